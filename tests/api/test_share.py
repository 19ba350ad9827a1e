import pytest

from gpuslice.api.errors import BadInput
from gpuslice.api.quantity import GIB
from gpuslice.api.resource import AllocatedDevices, Allocation, Config, Opaque, Result
from gpuslice.api.share import Share, held_capacity, share_of


def config(source, *requests, driver="gpuslice.dev", **fields):
    parameters = {"apiVersion": "gpuslice.dev/v1alpha1", "kind": "SliceConfig", **fields}
    return Config(source=source, requests=requests, opaque=Opaque(driver=driver, parameters=parameters))


def result(request="gpu", share_id="s", memory="10Gi", compute="25", **fields):
    consumed = {"memory": memory, "compute": compute} if share_id else {}
    where = {"driver": "gpuslice.dev", "pool": "n", "device": "gpu-0"}
    return Result(request=request, share_id=share_id, consumed_capacity=consumed, **where, **fields)


def share(held, *configs):
    return share_of(Allocation(devices=AllocatedDevices(results=(held,), config=configs)), held, 40 * GIB)


def test_a_slice_holds_what_it_consumed():
    assert share(result()) == Share(memory=10 * GIB, compute=25, limit=None, whole=False)


@pytest.mark.parametrize("held", [result(memory="40Gi", compute="1"), result(share_id="")])
def test_all_the_memory_is_the_whole_gpu(held):
    assert share(held) == Share(memory=40 * GIB, compute=100, limit=None, whole=True)


def test_admin_access_holds_nothing():
    assert held_capacity(result(admin_access=True)) == {}
    assert share(result(admin_access=True)).memory == 0


@pytest.mark.parametrize(
    ("configs", "limit"),
    [
        ([config("FromClass", computeLimit=60), config("FromClaim", computeLimit=40)], 40),
        ([config("FromClass", computeLimit=60), config("FromClaim", computeLimit=90)], 60),
        ([config("FromClaim", computeLimit=30), config("FromClaim", computeLimit=70)], 70),
        ([config("FromClaim", "gpu", computeLimit=30)], 30),
        ([config("FromClaim", "gpu/large", computeLimit=30)], 30),
        ([config("FromClaim", "gpu/small", computeLimit=30)], None),
        ([config("FromClaim", driver="nic.example.com", computeLimit="theirs")], None),
    ],
    ids=["lowered", "not raised", "last wins", "parent", "subrequest", "other request", "other driver"],
)
def test_the_limit_in_force(configs, limit):
    assert share(result("gpu/large"), *configs).limit == limit


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"computeLimit": "60"}, "without quotes"),
        ({"computeLimit": True}, "from 1 to 100"),
        ({"computeLimit": 0}, "from 1 to 100"),
        ({"computeLimit": 20}, "guaranteed compute 25, above its computeLimit of 20"),
        ({"computelimit": 60}, "no field 'computelimit'"),
        ({"kind": "GpuConfig"}, "write kind: SliceConfig"),
    ],
)
def test_a_bad_config_says_how_to_mend_it(fields, words):
    with pytest.raises(BadInput, match=words):
        share(result(), config("FromClaim", **fields))
