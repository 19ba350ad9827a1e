"""Reads the arguments that name objects, in the forms that kubectl takes. No I/O."""

from collections.abc import Sequence
from typing import NamedTuple

from gpuslice.api.errors import BadInput
from gpuslice.api.validation import is_dns_subdomain

_POD_WORDS = ("pod", "pods", "po")
_CLAIM_WORDS = ("claim", "claims", "resourceclaim", "resourceclaims")
_NODE_WORDS = ("node", "nodes", "no")


class Target(NamedTuple):
    kind: str
    """The kind as it was typed, in lower case, or "" for a bare name."""
    name: str

    @property
    def is_pod(self) -> bool:
        return self.kind in _POD_WORDS

    @property
    def is_claim(self) -> bool:
        return self.kind.removesuffix(".resource.k8s.io").removesuffix(".v1") in _CLAIM_WORDS

    @property
    def is_node(self) -> bool:
        return self.kind in _NODE_WORDS

    @property
    def is_owner(self) -> bool:
        """Returns whether this is a Job, a Deployment or the like, whose kind only the cluster can tell."""
        return bool(self.kind) and not (self.is_pod or self.is_claim or self.is_node)


def read_targets(words: Sequence[str]) -> list[Target]:
    """Reads `NAME`, `KIND/NAME...` or `KIND NAME...`."""
    if any("/" in word for word in words):
        if bare := next((word for word in words if "/" not in word), None):
            raise BadInput(f"{bare[:80]!r} has no kind, unlike the others: write each as KIND/NAME")
        pairs = [word.split("/", 1) for word in words]
    else:
        pairs = [["", *words]] if len(words) == 1 else [[words[0], name] for name in words[1:]]
    for kind, name in pairs:
        if not is_dns_subdomain(name) or (words != [name] and not is_dns_subdomain(kind.lower())):
            typed = f"{kind}/{name}" if words != [name] else name
            raise BadInput(f"{typed[:80]!r} cannot name an object: write NAME or KIND/NAME, and use -n")
    return list(dict.fromkeys(Target(kind.lower(), name) for kind, name in pairs))
