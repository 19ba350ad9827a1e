"""Adds to an answer the pod's queue and what its slices use, from its namespace's GPUUsage. No I/O."""

from msgspec.structs import replace

from gpuslice.api.meta import pod_option
from gpuslice.api.names import QUEUE
from gpuslice.api.receipt import receipt_of
from gpuslice.api.usage import Usage
from gpuslice.commands.diagnosis.own_usage import is_current, queue_among
from gpuslice.commands.why.answer import AllocatedDevice, Answer, QueueFigures
from gpuslice.commands.why.facts import PodFacts


def with_queue_and_use(answer: Answer, facts: PodFacts) -> Answer:
    if (usage := facts.usage) is None:
        return answer
    # Once it has started, a pod is charged to the queue that it named then, or else to the default.
    receipt = next(filter(None, map(receipt_of, facts.own_claims)), None)
    queue = queue_among(usage, receipt.queue if receipt else pod_option(facts.pod, QUEUE))
    if queue is None and receipt:
        queue = queue_among(usage, "")
    names = {claim.metadata.uid: claim.metadata.name for claim in facts.own_claims}
    used = {
        (names[each.claim_uid], each.request, each.device): each.use
        for each in (usage.slices if is_current(usage, facts.now) else ())
        if each.claim_uid in names
    }

    def with_use(device: AllocatedDevice) -> AllocatedDevice:
        use = used.get((device.claim, device.request, device.device), Usage())
        return replace(device, memory_used=use.memory, compute_used=use.compute)

    return replace(
        answer,
        devices=tuple(map(with_use, answer.devices)),
        queue=QueueFigures(queue.name, queue.guarantee, queue.limit, queue.used, queue.borrowed)
        if queue and queue.name
        else None,
    )
