"""Works out what a pod or a claim counts for, under the names that a ResourceQuota may have.

A name that begins with `requests.` has Kubernetes' meaning. With `limits.`, or no prefix, it has HAMi's:
memory and compute are summed over all of a pod's GPUs, and a whole GPU counts with all its memory.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator

from gpuslice.api.core import Pod
from gpuslice.api.names import COMPUTE, MEMORY
from gpuslice.api.policy import ResourceQuota
from gpuslice.api.quantity import MIB, Quantity, parse_quantity, whole
from gpuslice.api.resource import ExactRequest, ResourceClaim
from gpuslice.manifests.conversion.extended_resources import is_converted
from gpuslice.manifests.conversion.nvidia_claims import NVIDIA_CLASSES
from gpuslice.manifests.conversion.record import OWNER
from gpuslice.manifests.replaced import DEVICES_OF_CLASS, devices_by_class, read_replaced
from gpuslice.scheduling.cluster.resources import effective_requests

_REQUESTS, _LIMITS = "requests.", "limits."
_GPU, _MEMORY, _CORES = "nvidia.com/gpu", "nvidia.com/gpumem", "nvidia.com/gpucores"
TOTAL_MEMORY = _LIMITS + _MEMORY
_NVIDIA_DEVICES = tuple(name + DEVICES_OF_CLASS for name in NVIDIA_CLASSES)
_OUR_TEMPLATE = re.compile(rf"{OWNER}-(?:[0-9]+x)?(?:gpu|mig)\b")
_PROFILE = re.compile(r'\.profile == "([^"]+)"')


def counted_as(name: str) -> str | None:
    """Returns the key under which a ResourceQuota's entry is counted here, or None if it is not of GPUs."""
    if name in _NVIDIA_DEVICES:
        return name
    if name.startswith(_REQUESTS):
        return name if is_converted(name.removeprefix(_REQUESTS)) else None
    return _LIMITS + resource if is_converted(resource := name.removeprefix(_LIMITS)) else None


def is_counted_by_kubernetes(name: str) -> bool:
    return name.startswith(_REQUESTS) or name in _NVIDIA_DEVICES


def gpu_limits(quota: ResourceQuota) -> dict[str, int]:
    """Returns the quota's entries for GPUs, under the names that it gives them."""
    return {name: int(parse_quantity(hard)) for name, hard in quota.spec.hard.items() if counted_as(name)}


def converted_claim_keys(pod: Pod) -> list[str]:
    """Returns the keys of the claims made so far from the webhook's templates.

    This goes by the pod's spec, which its owner cannot edit, and which a copy of the pod keeps.
    """
    made = {each.name: each.resource_claim_name for each in pod.status.resource_claim_statuses}
    return [
        f"{pod.metadata.namespace}/{made[entry.name]}"
        for entry in pod.spec.resource_claims
        if made.get(entry.name) and _OUR_TEMPLATE.match(entry.resource_claim_template_name)
    ]


def unconverted_amounts(pod: Pod) -> Counter[str]:
    """Returns what a pod asks of a device plugin, as those from before a namespace was labelled do."""
    asked = Counter({name: amount for name, amount in effective_requests(pod).items() if is_converted(name)})
    totals: Counter[str] = Counter()
    for requests in (each.resources.requests for each in pod.spec.containers if asked):
        for name in (_MEMORY, _CORES):
            totals[name] += whole(requests.get(name, 0)) * whole(requests.get(_GPU, 1))
    return _prefixed(asked, asked | totals)


def converted_amounts(pod: Pod, claims: Iterable[ResourceClaim], gpu_memory: int) -> Counter[str]:
    """Returns what a pod asked for, or what its claims take if that is more.

    Each slice counts as one GPU, as under HAMi. A whole GPU that is not yet chosen has `gpu_memory` MiB.
    """
    asked: Counter[str] = Counter()
    totals: Counter[str] = Counter()
    for claim in claims:
        each_gpu: Counter[str] = Counter()
        for name, count, amounts, is_slice in _devices(claim, gpu_memory):
            asked[name] += count
            totals.update({resource: count * amount for resource, amount in amounts.items()})
            each_gpu |= amounts if is_slice else Counter()
        asked += each_gpu
    asked |= read_replaced(pod)
    return _prefixed(asked, asked | totals)


def claim_amounts(claim: ResourceClaim) -> tuple[Counter[str], Counter[str]]:
    """Returns the devices that a claim asks of NVIDIA's classes, and those that it asked until converted."""
    now, before = (
        Counter({name: amounts[name] for name in _NVIDIA_DEVICES if amounts[name]})
        for amounts in (devices_by_class(claim.spec), read_replaced(claim))
    )
    return now, Counter() if now else before


def _prefixed(requests: Counter[str], limits: Counter[str]) -> Counter[str]:
    pairs = ((_REQUESTS, requests), (_LIMITS, limits))
    return Counter({prefix + name: amount for prefix, its in pairs for name, amount in its.items() if amount})


def _devices(claim: ResourceClaim, gpu_memory: int) -> Iterator[tuple[str, int, Counter[str], bool]]:
    """Yields each request's resource name, its count, what one device takes, and whether it is a slice."""
    results = claim.status.allocation.devices.results if claim.status.allocation else ()
    for request in claim.spec.devices.requests:
        options = [option for _, option in request.alternatives]
        count = max((option.count or 1 for option in options), default=0)
        if profile := next(filter(None, map(_mig_profile, options)), None):
            yield f"nvidia.com/mig-{profile.replace('+', '.')}", count, Counter(), False
            continue
        asked = [option.capacity.requests for option in options]
        held = [each.consumed_capacity for each in results if each.request.partition("/")[0] == request.name]
        amounts: Counter[str] = Counter()
        for capacity in held if held and all(held) else asked:
            amounts |= _of_one_gpu(capacity, gpu_memory)
        yield _GPU, count, amounts, all(MEMORY in each for each in asked)


def _of_one_gpu(capacity: dict[str, Quantity], gpu_memory: int) -> Counter[str]:
    memory = -(-whole(capacity[MEMORY]) // MIB) if MEMORY in capacity else gpu_memory
    compute = whole(capacity.get(COMPUTE, 0))
    # A slice that asks for no compute is allocated 1.
    return Counter({_MEMORY: memory, _CORES: compute if compute > 1 else 0})


def _mig_profile(option: ExactRequest) -> str | None:
    found = (_PROFILE.search(each.cel.expression) for each in option.selectors if each.cel)
    return next((each[1] for each in found if each), None)
