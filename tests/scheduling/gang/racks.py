"""A cluster of zones, blocks and racks, and gangs that ask for them."""

from msgspec.structs import replace

from gpuslice.api.names import GANG, PREFERRED_TOPOLOGY, REQUIRED_TOPOLOGY
from gpuslice.api.topology import HOSTNAME
from gpuslice.scheduling.gang.place import place_gang
from tests.scheduling.builders import node
from tests.scheduling.gang.builders import RACK, World, gang, member

BLOCK = "example.com/block"
LEVELS = (BLOCK, RACK)
INDEX = "batch.kubernetes.io/job-completion-index"


def labels_of(name):
    """Node `ab1` is in rack b of block a. An underscore stands for a label that it lacks."""
    places = {level: value for level, value in zip(LEVELS, name, strict=False) if value != "_"}
    return places | {HOSTNAME: name}


class Racks(World):
    def __init__(self, *objects, cpu=64, **sizes):
        super().__init__(*objects, cpu=cpu, **sizes)
        for name in sizes:
            self.cluster.nodes.set_node(node(name, str(cpu), labels=labels_of(name)))

    def place(self, *members, **options):
        """Returns each member's node, or else the failure."""
        before = self.snapshot()
        outcome = place_gang(self.cluster, asking(*members, **options))
        assert self.snapshot() == before
        return [each.node for each in outcome] if isinstance(outcome, tuple) else outcome


def asking(*members, **options):
    return gang(*members, **{"topology": LEVELS} | options)


def required(level):
    return {REQUIRED_TOPOLOGY: level}


def preferred(level):
    return {PREFERRED_TOPOLOGY: level}


def kueue(**values):
    """`kueue(slice_size=2)` is the annotation podset-slice-size."""
    return {f"kueue.x-k8s.io/podset-{key.replace('_', '-')}": str(value) for key, value in values.items()}


def ranks(size, annotations, *args, first=0, role="", labels=None, **options):
    """Returns members with indices from `first`, or with none if that is None."""
    found = []
    for number in range(size):
        own = {GANG: "g"} | ({} if first is None else {INDEX: str(first + number)}) | (labels or {})
        own |= {"training.kubeflow.org/replica-type": role} if role else {}
        each = member(*args, labels=own, **options)
        pod = replace(each.pod, metadata=replace(each.pod.metadata, annotations=annotations))
        found.append(type(each)(pod, each.claims))
    return found


def domains(nodes, depth=2):
    return {name[:depth] for name in nodes}
