"""Warns of topology annotations with which a workload would never start.

The chart's list of levels is not among a user's files, so each label is judged by the nodes alone.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import msgspec
from msgspec.structs import replace

from gpuslice.api.core import Pod
from gpuslice.api.decode import convert
from gpuslice.api.errors import BadInput
from gpuslice.api.meta import Metadata
from gpuslice.api.names import GANG, GANG_SIZE, PREFERRED_TOPOLOGY, REQUIRED_TOPOLOGY
from gpuslice.api.operators import JOB_INDEX
from gpuslice.api.pod_options import has_gang_options, read_pod_options
from gpuslice.api.resource import ClaimSpec, ResourceClaim, ResourceClaimTemplate
from gpuslice.api.topology import HOSTNAME, PodTopology, has_topology, read_topology
from gpuslice.cel.errors import shown, suggestion
from gpuslice.commands.check.documents import Document
from gpuslice.commands.check.manifests import Manifest, objects_in
from gpuslice.manifests.conversion.extended_resources import mapping
from gpuslice.manifests.conversion.gpu_request import template, template_name
from gpuslice.manifests.conversion.record import OWNER
from gpuslice.manifests.slices import read_slice, with_slice
from gpuslice.manifests.workloads import pod_templates
from gpuslice.scheduling.cluster.cluster import Cluster
from gpuslice.scheduling.gang.capacity import MAX_MEMBERS
from gpuslice.scheduling.gang.groups import GangMember, GangRequest
from gpuslice.scheduling.gang.reading import read_gang
from gpuslice.scheduling.gang.topology.failure import never_in_domains
from gpuslice.scheduling.placement.policies import DEFAULT_POLICY

# An operator may label its pods as a gang, but these add nothing to their template.
_PLAIN_KINDS = ("Pod", "Job", "CronJob", "Deployment", "StatefulSet")


def topology_warnings(
    documents: Iterable[Document], manifests: Iterable[Manifest], cluster: Cluster
) -> Iterator[str]:
    """Yields a line for each mistake. Without Nodes in `cluster`, only the annotations are checked."""
    templates = {e.name: e.typed.spec.spec for e in manifests if isinstance(e.typed, ResourceClaimTemplate)}
    for document in documents:
        for item in objects_in(document.data, document.origin):
            name = mapping(item, "metadata").get("name", "")
            pods = list(pods_in(item, templates))
            for mistake in dict.fromkeys(_mistakes(item["kind"], pods, templates, cluster)):
                yield f"{item['kind']} {name} ({document.origin}): warning: {mistake}"


def pods_in(item: dict[str, Any], templates: dict[str, ClaimSpec]) -> Iterator[Pod]:
    """Yields the pod templates. One that asks for a slice gets its claim, which is added to `templates`."""
    for _, pod in pod_templates(item):
        with suppress(BadInput, msgspec.ValidationError):  # Its verdict, or the API server, will say why.
            if asked := read_slice(pod):
                spec = convert(template({}, asked.request), ResourceClaimTemplate).spec.spec
                templates[template_name(OWNER, asked.request)] = spec
            yield convert(with_slice(pod, asked.request, ()) if asked else pod, Pod)


def _mistakes(
    kind: str, pods: list[Pod], templates: Mapping[str, ClaimSpec], cluster: Cluster
) -> Iterator[str]:
    asked: list[tuple[Pod, PodTopology]] = []
    for pod in filter(has_topology, pods):
        try:
            asked.append((pod, read_topology(_labelled(pod, {JOB_INDEX: "0"}) if kind == "JobSet" else pod)))
        except BadInput as error:
            yield str(error)
    for key, stated in (
        (REQUIRED_TOPOLOGY, {own.required for _, own in asked} - {""}),
        (PREFERRED_TOPOLOGY, {own.preferred for _, own in asked} - {""}),
    ):
        if len(stated) > 1:
            listed = " and ".join(map(shown, sorted(stated)))
            yield f"its templates have {key} {listed}: give them all the same"
        if stated and kind in _PLAIN_KINDS and not any(map(has_gang_options, pods)):
            yield f"it has {key}, but its pods are no gang: add {GANG_SIZE}"
    rows = cluster.nodes.present().nonzero()[0].tolist() if asked else []
    if not rows:
        return
    known = {HOSTNAME}.union(*map(cluster.nodes.labels, rows))
    for pod, own in asked:
        if unknown := [label for label in own.levels if label not in known]:
            fix = suggestion(unknown[0], known) or ": name a level of the cluster's topology"
            yield f"no node has the topology label {shown(unknown[0])}{fix}"
        elif own.is_binding and len(pods) == 1:
            yield from _too_large(pod, own, templates, cluster)


def _labelled(pod: Pod, labels: Mapping[str, str]) -> Pod:
    return replace(pod, metadata=replace(pod.metadata, labels={**labels, **pod.metadata.labels}))


def _too_large(
    pod: Pod, own: PodTopology, templates: Mapping[str, ClaimSpec], cluster: Cluster
) -> Iterator[str]:
    """Goes by the claim templates that are in the files, so it can only miss a gang that is too large."""
    with suppress(BadInput):  # The claims have verdicts of their own.
        size = read_pod_options(pod := _labelled(pod, {GANG: "gang"})).gang_size or 1
        specs = [templates.get(each.resource_claim_template_name or "") for each in pod.spec.resource_claims]
        members = tuple(
            GangMember(
                replace(pod, metadata=replace(pod.metadata, uid=str(member))),
                tuple(
                    ResourceClaim(metadata=Metadata(uid=f"{member}/{number}"), spec=spec)
                    for number, spec in enumerate(filter(None, specs))
                ),
            )
            for member in range(min(size, MAX_MEMBERS))
        )
        request = GangRequest(members, DEFAULT_POLICY, None, own.levels)
        if error := never_in_domains(read_gang(cluster, request)):
            yield error.message
