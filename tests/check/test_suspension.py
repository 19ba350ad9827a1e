"""The warnings on a queue's policies, and on a pod whose memory limit would keep it from being suspended."""

import pytest

from gpuslice.commands.check.documents import Document
from gpuslice.commands.check.inventory import Inventory
from gpuslice.commands.check.manifests import read_manifests
from gpuslice.commands.check.suspension import memory_limit_warnings, policy_warnings
from gpuslice.commands.check.verdicts import evaluate
from tests.controller import manifests
from tests.diagnosis.objects import gpu_slice, grant_status, suspended, with_grant
from tests.top.test_map import claim

SUSPENDS = {"after": "30m", "action": "suspend"}


def queue(**spec):
    data = {"kind": "GPUQueue", "metadata": {"name": "q"}, "spec": {"namespaces": ["team"], **spec}}
    return Document(origin="q.yaml:1", data=data)


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ({"idle": SUSPENDS | {"oversubscripton": 2}}, "did you mean oversubscription"),
        ({"idle": {"after": "30 minutes"}}, "idle.after: '30 minutes' is not a duration"),
        ({"idle": {"after": 30}}, "idle is not valid"),
        ({"idle": {"after": "30m", "action": "suspnd"}}, "the action is warn, suspend or evict"),
        ({"idle": "suspend"}, "idle is not valid"),
        ({"idle": {"after": "30m", "oversubscription": 2}}, "set idle.action to suspend"),
        ({"reclaim": {"evictAfter": "1h"}}, "does nothing unless"),
    ],
)
def test_a_policy_that_would_do_nothing_is_named(spec, words):
    (warning,) = policy_warnings([queue(**spec), queue(idle=SUSPENDS, reclaim={"action": "suspend"})])
    assert warning.startswith("GPUQueue q (q.yaml:1): warning: ") and words in warning


@pytest.mark.parametrize(
    ("limits", "namespace", "action", "warned"),
    [
        (["8Gi"], "team", "suspend", True),
        (["20Gi", "1Gi"], "team", "suspend", True),
        (["24Gi", "1Gi"], "team", "suspend", False),
        (["8Gi", None], "team", "suspend", False),
        (["lots"], "team", "suspend", False),
        (["8Gi"], "other", "suspend", False),
        (["8Gi"], "team", "warn", False),
    ],
)
def test_a_memory_limit_is_named_only_if_it_is_surely_too_small_for_a_full_slice(
    limits, namespace, action, warned
):
    containers = [
        {"name": f"c{number}", "resources": {"limits": {"memory": each} if each else {}}}
        for number, each in enumerate(limits)
    ]
    metadata = {"name": "p", "annotations": {"gpuslice.dev/memory": "20Gi", "gpuslice.dev/container": "c0"}}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": {"containers": containers}}
    documents = [queue(idle=SUSPENDS | {"action": action}), Document(origin="p.yaml:1", data=pod)]
    found = list(memory_limit_warnings(documents, [], Inventory(), namespace))
    assert ["20Gi more than the program needs" in each for each in found] == [True] * warned


@pytest.mark.parametrize(
    ("status", "outcome", "is_lent"),
    [(grant_status(), "no-fit", False), (suspended(), "fits", True), (suspended("Reclaimed"), "fits", False)],
)
def test_a_claim_fits_in_a_suspended_slices_room_and_is_told_if_that_is_only_lent(status, outcome, is_lent):
    inventory = Inventory()
    inventory.add(gpu_slice("n", "1xL4"))
    inventory.add(with_grant(claim("n/asleep", 20, 10), status))
    ours = manifests.device_class("gpuslice.dev", 'device.driver == "gpuslice.dev"')
    files = [ours, manifests.claim("new", manifests.request(memory="10Gi"))]
    _, verdict = evaluate(inventory, read_manifests(Document(origin="a", data=each) for each in files))
    assert (verdict.outcome, "slices lend" in verdict.message) == (outcome, is_lent)
