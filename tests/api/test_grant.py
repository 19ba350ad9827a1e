import json
from pathlib import Path

import msgspec
import pytest
from msgspec.structs import replace

from gpuslice.api.grant import APPLIED, SliceSize, device_statuses, grant_status_of
from gpuslice.api.meta import Condition
from gpuslice.api.resource import ClaimStatus, DeviceStatus, ResourceClaim, Result

RESULT = Result(request="gpu", driver="gpuslice.dev", pool="node", device="gpu-0", share_id="a")


def test_a_grant_keeps_what_a_later_release_has_put_in_it_and_drops_what_we_unset():
    data = {
        "apiVersion": "gpuslice.dev/v1alpha1",
        "kind": "SliceGrant",
        "generation": 1,
        "figures": {"memory": 2, "compute": 20, "limit": 80, "bandwidth": 7},
        "before": {"memory": 1, "compute": 10},
        "provisional": True,
        "use": {"at": 5, "busy": 1, "watts": 70},
        "deadline": {"at": "noon"},
    }
    entry = DeviceStatus(driver="gpuslice.dev", pool="node", device="gpu-0", share_id="a", data=data)
    claim = ResourceClaim(status=ClaimStatus(devices=(entry,)))
    old = grant_status_of(claim, RESULT)
    grant = replace(
        old.grant, generation=2, figures=SliceSize(memory=3, compute=30), provisional=False, use=None
    )

    (written,) = device_statuses(claim, [(RESULT, replace(old, grant=grant))])

    assert msgspec.to_builtins(written.data) == {
        "apiVersion": "gpuslice.dev/v1alpha1",
        "kind": "SliceGrant",
        "generation": 2,
        "figures": {"memory": 3, "compute": 30, "bandwidth": 7},
        "before": {"memory": 1, "compute": 10},
        "deadline": {"at": "noon"},
    }


@pytest.mark.parametrize(("sample", "cause"), [("resized", None), ("suspended", "Held")])
def test_a_stored_grant_still_opens_and_every_field_of_it_is_read(sample, cause):
    data = json.loads(Path(__file__).with_name("grants-v1.json").read_text())[sample]
    applied = Condition(type=APPLIED, status="True", observed_generation=1)
    where = {"driver": "gpuslice.dev", "pool": "node", "device": "gpu-0", "share_id": "a"}
    entry = DeviceStatus(**where, data=data, conditions=(applied,))

    status = grant_status_of(ResourceClaim(status=ClaimStatus(devices=(entry,))), RESULT)

    assert (status.in_force.compute, status.suspended and status.suspended.cause) == (40, cause)
    (written,) = device_statuses(ResourceClaim(), [(RESULT, status)])
    assert json.loads(msgspec.json.encode(written.data)) == data
