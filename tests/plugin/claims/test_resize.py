"""The node's answers to grants, and the fence around them, with the test in the controller's place."""

import json
from pathlib import Path

import pytest

from gpuslice.api.errors import GpusliceError
from gpuslice.api.grant import BusyTime, Grant, SliceSize
from gpuslice.api.quantity import GIB
from gpuslice.gpu import mock_record
from gpuslice.kube import kinds
from gpuslice.kube.errors import ApiError
from tests.plugin.machine import join, limit, share
from tests.shim.machine import refused

pytestmark = [pytest.mark.cluster, pytest.mark.slow]

# One for each version ever released. Never edit them.
SAMPLE = json.loads((Path(__file__).parents[1] / "samples" / "grant-v1alpha1.json").read_text())
TOTALS = """
nvml, card, figures = ctypes.CDLL("libnvidia-ml.so.1"), c_uint64(), (c_uint64 * 3)()
assert not (nvml.nvmlInit_v2() or nvml.nvmlDeviceGetHandleByIndex_v2(0, byref(card)))
assert not nvml.nvmlDeviceGetMemoryInfo(card, figures)
[memory()[1], make("cuDeviceTotalMem_v2", 0), figures[0]]
"""


def running(machine, *results, **options):
    claim = machine.claim(*results, **options)
    machine.prepare(claim)
    return claim


def all_memory(machine):
    return str(machine.slices()[0].spec.devices[0].capacity["memory"].value)


def write_status(api, claim, status, **query):
    path = kinds.CLAIMS.path(claim.metadata.namespace, claim.metadata.name, "status")
    api.request("PATCH", path, {"status": status}, query=query, content_type="application/merge-patch+json")


def with_sample(machine, claim, **more_data):
    result = claim.status.allocation.devices.results[0]
    entry = {
        "driver": result.driver,
        "pool": result.pool,
        "device": result.device,
        "shareID": result.share_id,
    }
    write_status(
        machine.controller, claim, {"devices": [entry | SAMPLE | {"data": SAMPLE["data"] | more_data}]}
    )


def test_a_running_program_gets_its_new_memory_and_never_less_than_it_uses(machine):
    claim = running(machine, share("gpu-0", "2Gi", 20))
    with machine.program(claim) as program:
        assert machine.resize(claim, "6Gi") == "Resized"
        assert program(TOTALS) == [6 * GIB] * 3
        program("block = alloc(4 * GIB)")

        assert machine.resize(claim, "3Gi", compute=50) == "MemoryInUse"
        assert machine.answer(claim).status == "False"
        assert machine.enforced(claim) == machine.checkpointed(claim) == [(6144, 20, None)]
        (event,) = machine.wait_for(
            lambda: machine.api.events(claim.metadata.name, "ResizeRefused"), "an event"
        )
        assert "in use, so it cannot shrink to 3Gi" in event

        program('do("cuMemFree_v2", block)')
        assert machine.resize(claim, "3Gi", compute=50) == "Resized"
        assert program(TOTALS) == [3 * GIB] * 3
        with refused():
            program("alloc(3 * GIB)")


def test_a_new_limit_holds_and_use_is_written_only_while_it_is_asked_for(machine):
    claim = running(machine, share("gpu-0", "2Gi", 10))
    with machine.program(claim) as program:
        assert machine.resize(claim, limit=20) == "Resized" and machine.standing(claim).grant.use is None
        since = mock_record.read(machine.settings.mock_state, 0).until
        program.send("busy(600)")
        machine.grant(claim, measure=True)
        first = machine.wait_for(lambda: machine.standing(claim).grant.use, "a sample")
        machine.wait_for(lambda: machine.standing(claim).grant.use.busy > first.busy + 200, "more use")
        last, record = machine.standing(claim).grant.use, mock_record.read(machine.settings.mock_state, 0)
        assert record.busy(since, record.until, pid=program.pid) < 0.2 * (record.until - since) + 0.1
        assert last.busy - first.busy < 0.2 * (last.at - first.at) + 100

        machine.grant(claim, compute=15)
        last = machine.standing(claim).grant.use
        machine.answer(claim)
        assert machine.resize(claim, "81Gi") == "NoRoom" and machine.standing(claim).grant.use == last


def test_growth_needs_room_and_room_given_up_is_free_once_applied(machine):
    grower, other = running(machine, share("gpu-0", "10Gi", 20)), running(machine, share("gpu-0", "60Gi", 70))
    assert [machine.resize(grower, "30Gi"), machine.resize(grower, compute=31)] == ["NoRoom"] * 2
    assert "other slices still hold memory 60Gi and compute 70" in machine.answer(grower).message
    assert (
        machine.resize(other, "40Gi", compute=60) == machine.resize(grower, "30Gi", compute=40) == "Resized"
    )
    assert "still hold memory 70Gi and compute 100" in machine.refusal(machine.claim(share("gpu-0", "1Gi")))


def test_growth_that_races_a_new_claim_for_the_same_room_never_overbooks(machine):
    grower, rival = running(machine, share("gpu-0", "10Gi")), machine.claim(share("gpu-0", "50Gi"))
    with machine.calling("Prepare", rival) as call:
        grew = machine.resize(grower, "50Gi") == "Resized"
        assert bool(call.result().claims[rival.metadata.uid].error) == grew


def test_each_slice_has_its_own_answer_and_another_drivers_entry_is_left_alone(machine):
    nic = {"driver": "nic.example.com", "pool": machine.name, "device": "nic-0"}
    slices = share("gpu-0", "1Gi", request="a"), share("gpu-2", "1Gi", request="b")
    claim = running(machine, *slices, nic | {"request": "nic"})
    entry = nic | {"data": {"speed": 2.5, "lag": None}, "networkData": {"ips": ["10.0.0.1/24"]}}
    write_status(machine.api, claim, {"devices": [entry]})
    for position in (0, 1):
        machine.grant(claim, "40Gi", position)
    assert [machine.answer(claim, position).reason for position in (0, 1)] == ["Resized", "NoRoom"]
    assert machine.enforced(claim) == [(1024, 1, None), (40960, 1, None)]


def test_only_what_runs_under_the_shim_can_change_and_it_stays_there(machine):
    everything = all_memory(machine)
    instance = next(each.name for each in machine.slices()[0].spec.devices if "mig" in each.name)
    for fixed in (running(machine, share("gpu-1", everything)), running(machine, share(instance))):
        assert machine.resize(fixed, "2Gi") == "NotResizable"

    claim = running(machine, share("gpu-0", everything), config=[limit(60)])
    assert machine.resize(claim, "2Gi", compute=70) == "NotResizable"
    assert machine.resize(claim, "2Gi") == "Resized" and machine.enforced(claim) == [(2048, 1, 60)]
    assert machine.resize(claim, everything, limit=None) == "Resized"
    machine.unprepare(claim)
    assert "/etc/ld.so.preload" in machine.mounts(*machine.prepare(claim))
    assert machine.enforced(claim)[0][1:] == (100, None)


def test_a_claim_starts_with_a_grant_made_before_it_was_prepared_if_that_fits(machine):
    early, greedy = machine.claim(share("gpu-0", "70Gi")), machine.claim(share("gpu-0", "10Gi"))
    running(machine, share("gpu-0", "20Gi"))
    for claim, memory, starts_with, reason in [
        (early, "30Gi", 30, "Resized"),
        (greedy, "40Gi", 10, "NoRoom"),
    ]:
        machine.grant(claim, memory)
        machine.prepare(claim)
        assert machine.enforced(claim) == [(starts_with * 1024, 1, None)]
        assert machine.answer(claim).reason == reason


def test_no_grant_lifts_a_slice_above_its_classs_limit(machine):
    live, early = (machine.claim(share("gpu-0", "1Gi"), config=[limit(50, "FromClass")]) for _ in range(2))
    machine.prepare(live)
    machine.grant(early, limit=51)
    machine.prepare(early)
    assert "above its class's computeLimit of 50" in machine.answer(early).message
    assert machine.resize(live, limit=51) == machine.resize(live, limit=None) == "NotResizable"
    assert machine.enforced(live) == machine.enforced(early) == [(1024, 1, 50)]
    assert machine.resize(live, limit=40) == machine.resize(live, limit=50) == "Resized"


def test_a_grant_as_first_released_is_read_and_what_a_later_release_adds_is_kept(machine):
    claim = machine.claim(share("gpu-0", "10Gi", 25))
    with_sample(machine, claim, later={"field": [1]})
    assert machine.standing(claim).pending
    assert machine.standing(claim).grant == Grant(
        generation=2,
        figures=SliceSize(memory=12 * GIB, compute=25, limit=80),
        before=SliceSize(memory=10 * GIB, compute=25),
        asked="memory=12Gi,limit=80,attempt=2",
        provisional=True,
        measure=True,
        use=BusyTime(at=86_400_000, busy=1250),
    )
    machine.prepare(claim)
    assert machine.answer(claim).status == "True" and machine.enforced(claim) == [(12288, 25, 80)]


def test_dying_at_any_step_leaves_booked_what_the_agent_has_and_the_next_plugin_answers(machine):
    claim = running(machine, share("gpu-0", "10Gi", 60))
    for step in (1, 2, 3):
        (machine.settings.directory / "fuse").write_text(str(step))
        machine.grant(claim, f"{10 + step}Gi", compute=60 - step)
        with pytest.raises(GpusliceError, match="plugin"):
            machine.answer(claim)
        (booked,), (enforced,) = machine.checkpointed(claim), machine.enforced(claim)
        assert booked[0] >= enforced[0] and booked[1] >= enforced[1]
        machine.restart_plugin()
        assert machine.answer(claim).status == "True"
        assert (
            machine.enforced(claim) == machine.checkpointed(claim) == [((10 + step) * 1024, 60 - step, None)]
        )


def test_a_rebuilt_checkpoint_has_the_resized_figures_and_passing_trouble_is_waited_out(machine):
    claim, ending = running(machine, share("gpu-0", "70Gi")), machine.claim(share("gpu-0", "50Gi"))
    assert machine.resize(claim, "20Gi") == "Resized"
    answer = machine.answer(claim)
    machine.prepare(ending)
    machine.pod(claim, ending)
    machine.processes.stop("plugin")
    machine.settings.checkpoint.unlink()
    machine.start_plugin(patience=60)
    machine.wait_until_ready()
    assert machine.checkpointed(claim) == [(20480, 1, None)] and machine.answer(claim) == answer

    machine.grant(claim, "40Gi")
    assert machine.resize(ending, compute=5) == "Resized" and machine.standing(claim).pending
    machine.processes.stop("agent")
    machine.unprepare(ending)
    machine.wait_for(lambda: machine.checkpointed(claim) == [(40960, 1, None)], "the growth to be booked")
    machine.start_agent()
    assert machine.answer(claim).status == "True" and machine.enforced(claim) == [(40960, 1, None)]
    machine.restart_plugin()


def test_what_was_booked_for_a_refused_grant_is_given_back_once_the_agent_confirms_it(machine):
    claim = running(machine, share("gpu-0", "10Gi"))
    machine.processes.stop("agent")
    assert machine.resize(claim, "40Gi") == "NodeTrouble" and machine.checkpointed(claim) == [
        (40960, 1, None)
    ]
    machine.start_agent()
    machine.wait_for(
        lambda: machine.checkpointed(claim) == machine.enforced(claim) == [(10240, 1, None)],
        "the old figures",
    )


def test_the_fence_lets_each_write_only_its_own_part(machine, plane):
    foreign = {"request": "nic", "driver": "nic.example.com", "device": "nic-0"}
    claim = machine.claim(share("gpu-0", "10Gi"), share("gpu-1", "1Gi", request="other"), foreign)
    with_sample(machine, claim)
    status = json.loads(machine.api.request("GET", kinds.CLAIMS.path(machine.namespace, claim.metadata.name)))
    (entry,), results = status["status"]["devices"], status["status"]["allocation"]["devices"]["results"]
    second, nic = (
        {key: r[key] for key in ("driver", "pool", "device", "shareID") if key in r} for r in results[1:]
    )
    granted, applied = entry["conditions"]

    def changed(**fields):
        return {"devices": [entry | fields]}

    writes = {
        "answer": changed(conditions=[applied | {"observedGeneration": 2}, granted]),
        "use": changed(data=entry["data"] | {"use": {"at": 1, "busy": 1}}),
        "activity": changed(data=entry["data"] | {"activity": {"suspended": True}}),
        "suspension": changed(data=entry["data"] | {"suspension": {"cause": "Idle", "since": 1}}),
        "figures": changed(data=entry["data"] | {"figures": {"memory": 1, "compute": 99}}),
        "verdict": changed(conditions=[granted | {"status": "False"}, applied]),
        "add": {"devices": [entry, second]},
        "remove": {"devices": None},
        "foreign": {"devices": [nic, entry]},
        "reserve": {"reservedFor": [{"resource": "pods", "name": "pod", "uid": "uid"}]},
        "clear": {"allocation": None, "devices": None},
    }

    def allowed(api):
        passed = set()
        for name, write in writes.items():
            try:
                write_status(api, claim, write, dryRun="All")
                passed.add(name)
            except ApiError as error:
                assert "gpuslice-fence" in str(error) and "resulted in error" not in str(error)
        return passed

    machine.wait_for(lambda: "figures" not in allowed(machine.api), "the fence to be up")
    assert allowed(machine.controller) == set(writes)
    assert allowed(machine.api) == {"foreign", "reserve", "clear"}
    assert allowed(machine.api.acting_as(machine.settings.kubeconfig)) == {"answer", "use", "activity"}
    assert allowed(machine.api.acting_as(join(plane, machine.api, "elsewhere"))) == set()

    machine.allocate(theirs := machine.claim(foreign))
    write_status(machine.api, theirs, {"allocation": {"devices": {"results": results[2:]}}, "devices": [nic]})
