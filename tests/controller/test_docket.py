from gpuslice.api.core import Pod
from gpuslice.api.decode import convert
from gpuslice.api.resource import ResourceClaim
from gpuslice.controller.choice import shape_of, what_could_help
from gpuslice.controller.docket import Docket
from gpuslice.controller.line import Change
from gpuslice.controller.needs import Needs
from gpuslice.scheduling.nodes import NodeReason
from gpuslice.scheduling.outcomes import NoFit, Rejection
from tests.controller.manifests import claim, pod, request


def waiting(namespace, name, labels=None, **spec):
    metadata = {"namespace": namespace, "name": name, "uid": name, "labels": labels or {}}
    return convert(pod(name, "gpu", **spec) | {"metadata": metadata}, Pod)


def refused(*reasons):
    return NoFit(reasons=tuple(Rejection(reason=reason.name, nodes=1) for reason in reasons), message="")


async def test_a_namespace_whose_claims_are_costly_lets_others_go_first():
    docket = Docket(on_close=lambda pod: None)
    for namespace, name in (("costly", "a"), ("cheap", "b"), ("costly", "c")):
        docket.pod_changed(None, waiting(namespace, name))
    for _ in range(1000):
        docket.charge("cheap", 0.01)
    for _ in range(4):
        docket.charge("costly", 0.09)
    assert [(await docket.next()).pod.metadata.name for _ in range(3)] == ["b", "a", "c"]


def test_a_pod_leaving_wakes_only_those_it_could_have_been_in_the_way_of():
    assert Change.POD_LEFT not in what_could_help(refused(NodeReason.TAINTED, NodeReason.NOT_SELECTED))
    assert Change.POD_LEFT in what_could_help(refused(NodeReason.TAINTED, NodeReason.INSUFFICIENT))
    assert Change.POD_CAME not in what_could_help(refused(NodeReason.INSUFFICIENT))
    assert Change.POD_CAME in what_could_help(refused(NodeReason.AFFINITY))


def test_labels_tell_waiting_pods_apart_only_when_the_refusal_turns_on_them():
    def shapes(outcome, *pods):
        needs = Needs((convert(claim("c", request()), ResourceClaim),), ())
        return len({shape_of(each, needs, outcome) for each in pods})

    jobs = [waiting("team", name, {"job": name}) for name in "abc"]
    assert shapes(refused(NodeReason.INSUFFICIENT), *jobs) == 1
    assert shapes(refused(NodeReason.UNWELCOME), *jobs) == 3
    assert shapes(refused(NodeReason.INSUFFICIENT), *jobs, waiting("team", "small", cpu=1)) == 2
