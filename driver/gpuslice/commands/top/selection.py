"""Works out what `top` is to show from its arguments, which may name nodes, pods, or what owns pods."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from gpuslice.api.errors import BadInput
from gpuslice.commands.diagnosis.reader import ClusterReader
from gpuslice.commands.targets.arguments import Target, read_targets
from gpuslice.commands.targets.discovery import ServedKinds, discover
from gpuslice.commands.targets.ownership import find_owned
from gpuslice.commands.targets.pods import find_pod
from gpuslice.kube.client import Client
from gpuslice.kube.kinds import CLAIMS


@dataclass(frozen=True)
class Selection:
    """Selects the slices of some `targets`, on the nodes that match `patterns`. Either may be empty."""

    patterns: Sequence[str] = ()
    targets: Sequence[Target] = ()
    kinds: ServedKinds | None = None

    def __str__(self) -> str:
        return ", ".join(f"{each.kind}/{each.name}" for each in self.targets)

    async def claim_keys(self, client: Client, namespace: str) -> tuple[set[str], list[str]]:
        """Returns the targets' claims as they are now, and notes. Raises `BadInput` if one does not exist."""
        reader, keys, notes = ClusterReader(client), set[str](), list[str]()
        for target in self.targets:
            if target.is_claim:
                found = await reader.list_all(CLAIMS, namespace, fields=f"metadata.name={target.name}")
                if not found:
                    raise BadInput(f"there is no claim {target.name}: check the name, and -n")
                keys.update(found)
            elif self.kinds and target.is_owner:
                owned = await find_owned(reader, self.kinds, namespace, target)
                keys.update(key for pod in owned.pods if not pod.finished for key in pod.claim_keys)
                notes += owned.notes
            else:
                keys.update((await find_pod(reader, namespace, target.name)).claim_keys)
        return keys, notes


async def read_selection(client: Client, words: Sequence[str], nodes: Collection[str]) -> Selection:
    """Bare words are nodes, unless the first of several is a kind, as in `job train`, and not a node."""
    if not any("/" in word for word in words):
        if len(words) < 2 or words[0] in nodes:
            return Selection(words)
        if Target(words[0].lower(), "").is_node:
            return Selection(words[1:])
        if Target(words[0].lower(), "").is_owner and not (await discover(client)).find(words[0].lower()):
            return Selection(words)
    # Only a node's name may have wildcards.
    split = {word: word.partition("/") for word in words}
    patterns = {word: name for word, (kind, _, name) in split.items() if Target(kind.lower(), name).is_node}
    rest = [word for word in words if word not in patterns]
    targets = read_targets(rest) if rest else []
    kinds = await discover(client) if any(each.is_owner for each in targets) else None
    return Selection(list(patterns.values()), targets, kinds)
