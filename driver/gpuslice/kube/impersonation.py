"""Says whom a request is to be made as, in the headers that the API server reads for that."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from urllib.parse import quote

from gpuslice.api.errors import BadInput


@dataclass(frozen=True)
class Impersonation:
    user: str = ""
    uid: str = ""
    groups: Sequence[str] = ()
    extra: Mapping[str, Sequence[str]] = field(default_factory=dict)

    def over(self, other: "Impersonation") -> "Impersonation":
        """Returns these settings with `other`'s for the rest, as kubectl's flags go over a kubeconfig."""
        return Impersonation(
            self.user or other.user,
            self.uid or other.uid,
            self.groups or other.groups,
            {**other.extra, **self.extra},
        )

    def headers(self) -> tuple[tuple[str, str], ...]:
        """Raises `BadInput` for what the server would refuse, or would take for no impersonation at all."""
        if not self.user:
            if self.uid or self.groups or self.extra:
                raise BadInput(
                    "groups, a uid or extra fields can be impersonated only together with a user: give --as, "
                    "or set `as` in the kubeconfig"
                )
            return ()
        headers = (
            ("Impersonate-User", self.user),
            *([("Impersonate-Uid", self.uid)] if self.uid else ()),
            *(("Impersonate-Group", group) for group in self.groups),
            *(
                (f"Impersonate-Extra-{quote(key, safe='')}", value)
                for key, values in self.extra.items()
                for value in values
            ),
        )
        for _, value in headers:
            if not (value.strip() and value.isprintable()):
                raise BadInput(f"{value[:80]!r} cannot be impersonated: give a name, on one line")
        return headers
