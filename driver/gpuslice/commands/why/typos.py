"""Finds typos in a pod that nothing rejects, but that make it wait or run otherwise than intended."""

import difflib
from collections.abc import Iterator

from gpuslice.api import names
from gpuslice.cel.errors import closest, shown
from gpuslice.commands.diagnosis.objects import Pod
from gpuslice.commands.why.facts import PodFacts
from gpuslice.manifests.mistakes import claim_mistakes

_OUR_KEYS = frozenset(each for each in vars(names).values() if str(each).startswith(f"{names.DRIVER}/"))
_USERS_KEYS = (
    *(names.QUEUE, names.PREEMPTIBLE, names.GANG, names.GANG_SIZE, names.RUNTIME, names.FLOPS),
    *(names.GANG_MIN_SIZE, names.REQUIRED_TOPOLOGY, names.PREFERRED_TOPOLOGY),
    *(names.RANK_WEIGHTS, names.TOTAL_COMPUTE, names.TOTAL_CPU, names.REBALANCE, names.RESIZE),
)


def misspelt_keys(pod: Pod) -> Iterator[str]:
    meant = {key.partition("/")[2]: key for key in _USERS_KEYS}
    for kind, keys in (("label", pod.metadata.labels), ("annotation", pod.metadata.annotations)):
        for key in sorted(keys.keys() - _OUR_KEYS):
            prefix, _, name = key.lower().rpartition("/")
            if difflib.get_close_matches(prefix, [names.DRIVER], cutoff=0.75):
                for near in difflib.get_close_matches(name, meant, n=1, cutoff=0.75):
                    yield f"the {kind} {key} is ignored: did you mean {meant[near]}?"


def misspelt_node_labels(facts: PodFacts) -> Iterator[str]:
    for key, value in () if facts.pod.spec.node_name else facts.pod.spec.node_selector.items():
        values = facts.node_labels.get(key, set())
        if not values and (near := closest(key, facts.node_labels)):
            yield f"no node has the label {key} of its nodeSelector: did you mean {near}?"
        # A merely similar value is likely to be another real one, of a pool that is scaled to zero.
        elif value not in values and (alike := [its for its in values if its.lower() == value.lower()]):
            yield f"no node has {shown(value)} as its {key}: did you mean {shown(alike[0])}?"


def mistakes_in_claims(facts: PodFacts) -> Iterator[str]:
    for claim in facts.own_claims:
        if not facts.is_foreign(claim):
            yield from claim_mistakes(claim.spec.devices, facts.known_attributes)


def unused_claims(pod: Pod) -> list[str]:
    containers = pod.spec.init_containers + pod.spec.containers
    used = {claim.name for container in containers for claim in container.resources.claims}
    return [entry.name for entry in pod.spec.resource_claims if entry.name not in used]
