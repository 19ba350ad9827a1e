"""Checks that Kueue admits gpuslice's claims, counts them, and leaves their pods time to start."""

from collections import defaultdict
from collections.abc import AsyncIterator, Collection, Iterable, Iterator

from gpuslice.api import core
from gpuslice.api.gates import is_held_by_others
from gpuslice.api.meta import Condition, Object, Struct, pod_option
from gpuslice.api.names import SLICE_MEMORY
from gpuslice.api.resource import Request
from gpuslice.api.waiting import read_waiting
from gpuslice.commands.diagnosis.reader import ClusterReader
from gpuslice.commands.diagnosis.words import join_names
from gpuslice.commands.doctor.custom_resources import is_served
from gpuslice.commands.doctor.finding import Finding, Result
from gpuslice.commands.doctor.kueue_setup import KueueSetup, read_setup
from gpuslice.commands.doctor.requests import GpuRequests, our_classes, unbound_pods
from gpuslice.kube.kinds import Kind

_GUIDE = "docs/guides/kueue.md"
# Kueue puts this annotation on the pods of a workload that it has admitted.
_WORKLOAD = "kueue.x-k8s.io/workload"
_REFUSALS_SHOWN, _LONGEST_MESSAGE = 5, 300


class _PodSet(Struct, frozen=True, kw_only=True):
    template: core.Pod = core.Pod()


class _WorkloadSpec(Struct, frozen=True, kw_only=True):
    pod_sets: tuple[_PodSet, ...] = ()


class _WorkloadStatus(Struct, frozen=True, kw_only=True):
    conditions: tuple[Condition, ...] = ()


class KueueWorkload(Object, frozen=True, kw_only=True):
    spec: _WorkloadSpec = _WorkloadSpec()
    status: _WorkloadStatus = _WorkloadStatus()

    def condition(self, kind: str) -> Condition:
        return next((each for each in self.status.conditions if each.type == kind), Condition())

    @property
    def refusal(self) -> str:
        """Returns why Kueue will not queue the workload's claims, or "" if it waits for another reason."""
        reserved, requeued = self.condition("QuotaReserved"), self.condition("Requeued")
        is_refused = (reserved.status, requeued.status, requeued.reason) == ("False", "False", "Inadmissible")
        return reserved.message[:_LONGEST_MESSAGE] if is_refused else ""


class _ResourceGroup(Struct, frozen=True, kw_only=True):
    covered_resources: tuple[str, ...] = ()


class _ClusterQueueSpec(Struct, frozen=True, kw_only=True):
    resource_groups: tuple[_ResourceGroup, ...] = ()


class _ClusterQueue(Object, frozen=True, kw_only=True):
    spec: _ClusterQueueSpec = _ClusterQueueSpec()


# The fields that are read here are the same in both versions.
_VERSIONS = [
    (
        Kind(version, "ClusterQueue", "clusterqueues", _ClusterQueue),
        Kind(version, "Workload", "workloads", KueueWorkload),
    )
    for version in ("kueue.x-k8s.io/v1beta2", "kueue.x-k8s.io/v1beta1")
]


async def kueue(reader: ClusterReader, _: str) -> AsyncIterator[Finding]:
    served = [kinds for kinds in _VERSIONS if await is_served(reader, kinds[0])]
    if not served or not (queues := await reader.list_all(served[0][0])):
        yield Finding(Result.OK, "there is no ClusterQueue of Kueue")
        return
    covered = {
        name
        for queue in queues.values()
        for group in queue.spec.resource_groups
        for name in group.covered_resources
    }
    listed = (await reader.list_all(served[0][1])).values()
    workloads = [each for each in listed if each.condition("Finished").status != "True"]
    requests, setup = await GpuRequests.read(reader), await read_setup(reader)
    findings = list(assess_refusals(workloads, requests))
    if setup is None:
        cause = "Kueue's manager is not a Deployment that can be found here, so its settings were not read"
        findings.append(Finding(Result.NOTE, cause, f"Compare them with {_GUIDE}."))
    else:
        findings += [
            *assess_mappings(setup, [each.key for each in our_classes(requests.classes)], covered),
            *assess_counting(setup, workloads, requests, covered),
            *assess_waits(setup, await unbound_pods(reader)),
        ]
    for finding in findings or [Finding(Result.OK, "Kueue admits workloads with gpuslice's claims")]:
        yield finding


def assess_mappings(
    setup: KueueSetup, classes: Collection[str], covered: Collection[str]
) -> Iterator[Finding]:
    if not setup.counts_claims:
        return
    if unmapped := [name for name in classes if name not in setup.mappings]:
        yield Finding(
            Result.WARNING if len(unmapped) == len(classes) else Result.NOTE,
            f"Kueue admits no workload that claims the DeviceClass {join_names(unmapped)}, as it is not in "
            "resources.deviceClassMappings",
            f"Add it in {setup.source}, and restart Kueue: see {_GUIDE}.",
        )
    resources = {setup.mappings[name].name for name in classes if name in setup.mappings}
    if (uncovered := resources.difference(covered)) and not setup.ignores_undeclared:
        yield Finding(
            Result.WARNING,
            f"Kueue counts gpuslice's claims as {join_names(uncovered)}, for which no ClusterQueue has quota",
            f"Add it to the coveredResources of the teams' ClusterQueues: see {_GUIDE}.",
        )


def assess_refusals(workloads: Iterable[KueueWorkload], requests: GpuRequests) -> Iterator[Finding]:
    """Passes on Kueue's own verdicts, which stay right whatever its version and feature gates allow."""
    refused = defaultdict[tuple[str, str], list[str]](list)
    for workload in workloads:
        if workload.refusal and (asked := list(_requests_of(workload, requests))):
            refused[workload.refusal, _fix_for(asked)].append(workload.key)
    causes = sorted(refused.items())
    for (cause, fix), names in causes[:_REFUSALS_SHOWN]:
        yield Finding(Result.WARNING, f"Kueue refuses Workload {join_names(names)}: {cause}", fix)
    if rest := [name for _, names in causes[_REFUSALS_SHOWN:] for name in names]:
        fix = "Run `kubectl describe workload` on each."
        yield Finding(Result.WARNING, f"Kueue also refuses Workload {join_names(rest)}", fix)


def _fix_for(asked: Collection[tuple[core.PodClaim, Request]]) -> str:
    if any(entry.resource_claim_name for entry, _ in asked):
        return "Name a ResourceClaimTemplate instead of a ResourceClaim."
    if any(request.first_available for _, request in asked):
        return "Replace firstAvailable with one request under `exactly`."
    if any(request.exactly and request.exactly.allocation_mode == "All" for _, request in asked):
        return "Replace allocationMode: All with a count."
    return f"Map the class in Kueue's configuration, or correct the claim: see {_GUIDE}."


def assess_counting(
    setup: KueueSetup, workloads: Iterable[KueueWorkload], requests: GpuRequests, covered: Collection[str]
) -> Iterator[Finding]:
    """Reports the slices that Kueue's quota takes for whole GPUs, and those that it does not see at all."""
    counted = {name: each for name, each in setup.mappings.items() if each.name in covered}
    as_whole, unseen = set[str](), set[str]()
    for workload in workloads:
        for _, request in _requests_of(workload, requests):
            mapping = request.exactly and counted.get(request.exactly.device_class_name)
            if request.exactly and request.exactly.capacity.requests and mapping and not mapping.sources:
                as_whole.add(workload.key)
        for template in (each.template for each in workload.spec.pod_sets):
            is_annotated = pod_option(template, SLICE_MEMORY)
            if is_annotated and not any(requests.by_entry(template, workload.metadata.namespace)):
                unseen.add(workload.key)
    if as_whole and setup.counts_claims:
        yield Finding(
            Result.NOTE,
            f"Kueue charges a whole device for each slice of Workload {join_names(as_whole)}",
            f"Allow for that in its quotas, or have it count memory: see {_GUIDE}.",
        )
    if unseen and (
        "nvidia.com/gpu" in covered or any(c.key in counted for c in our_classes(requests.classes))
    ):
        yield Finding(
            Result.WARNING,
            f"Workload {join_names(unseen)} asks for a slice by annotation, which Kueue's quota does not see",
            "Use a ResourceClaimTemplate there, or hold the team to a GPUQueue's limit.",
        )


def assess_waits(setup: KueueSetup, unbound: Iterable[core.Pod]) -> Iterator[Finding]:
    waiting = {
        f"{pod.metadata.namespace}/{name}"
        for pod in unbound
        if (name := pod.metadata.annotations.get(_WORKLOAD))
        and read_waiting(pod)
        and not is_held_by_others(pod)
    }
    if waiting and setup.pods_ready_timeout:
        yield Finding(
            Result.WARNING,
            f"Kueue has admitted Workload {join_names(waiting)}, whose pods wait for GPUs. After "
            f"{setup.pods_ready_timeout[:40]} it deletes them, and they lose their place",
            "Run `gpuslice why` on the pods. Keep Kueue's quota within what the team's GPUQueue allows, or "
            f"raise waitForPodsReady.timeout in {setup.source}.",
        )


def _requests_of(workload: KueueWorkload, requests: GpuRequests) -> Iterator[tuple[core.PodClaim, Request]]:
    for each in workload.spec.pod_sets:
        yield from requests.by_entry(each.template, workload.metadata.namespace)
