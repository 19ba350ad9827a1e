"""A queue's `idle` and `reclaim` policies on a real API server."""

import pytest

from gpuslice.sandbox.cluster import CommandFailed
from tests.controller.manifests import gpu_queue

pytestmark = [pytest.mark.cluster, pytest.mark.slow, pytest.mark.usefixtures("controller")]


def test_a_time_of_zero_is_refused_with_its_cause(plane, tenant):
    for policy, cause in (
        ({"idle": {"after": "0s"}}, "every slice would be idle"),
        ({"idle": {"after": "1m", "action": "suspend", "turn": "0m"}}, "no slice would run"),
        ({"reclaim": {"action": "suspend", "evictAfter": "0.0h"}}, "would be evicted at once"),
    ):
        with pytest.raises(CommandFailed, match=cause):
            plane.apply(gpu_queue("lab", tenant, **policy))
