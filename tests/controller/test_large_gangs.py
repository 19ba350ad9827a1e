"""A leader that is told of objects directly. Nothing can start, so it has nothing to write."""

from msgspec.structs import replace

from gpuslice.api.core import Pod
from gpuslice.api.decode import convert
from gpuslice.api.names import GATE
from gpuslice.scheduling.placement.place import place
from gpuslice.scheduling.reasons import Reason
from gpuslice.scheduling.workload import equivalence_hash
from tests.controller import manifests
from tests.controller.in_process import leader_without_a_client
from tests.scheduling.builders import allocated, ask, claim, device_class, gpus, node, pod, resource_slice


def show(informer, item):
    informer.update(item.key, replace(item, metadata=replace(item.metadata, resource_version="1")), 1)


def member(name, phase="Pending", **spec):
    manifest = manifests.labelled(manifests.pod(name, claims=[name], **spec), gang="elastic", gang_size=2)
    manifest["metadata"] |= {"namespace": "team", "uid": name}
    return convert(manifest | {"status": {"phase": phase}}, Pod)


async def test_members_beyond_a_gangs_size_are_queued_a_few_at_a_time_and_are_tried_as_one():
    leader = leader_without_a_client()
    informers = leader.informers
    show(informers.classes, device_class("gpu", 'device.driver == "gpuslice.dev"'))
    show(informers.nodes, node("a"))
    show(informers.slices, resource_slice(gpus(2)))
    for each in (claim(ask(), name=name) for name in ("first", "second")):
        await leader.scheduler.handlers.apply_events()
        show(informers.claims, allocated(each, place(leader.cache.cluster, pod(), [each])))
        show(informers.pods, member(each.metadata.name, "Running", nodeName="a"))
    for number in range(100):
        show(informers.claims, claim(ask(), name=f"more-{number}"))
        show(informers.pods, member(f"more-{number}", schedulingGates=[{"name": GATE}]))

    def queued():
        return {workload.pods[0].metadata.name for workload in leader.queue.pending()}

    await leader.scheduler.run_until_idle()
    assert queued() == {f"more-{number}" for number in range(32)}
    assert len(set(map(equivalence_hash, leader.queue.pending()))) == 1
    assert leader.statuses.reason_of("team/more-99") == Reason.BEHIND_OTHERS

    informers.pods.update("team/more-0", None, 2)
    await leader.scheduler.run_until_idle()
    assert queued() == {f"more-{number}" for number in range(1, 33)}
