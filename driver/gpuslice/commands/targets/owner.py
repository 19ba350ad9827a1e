"""Defines an object of any kind that may own pods. A custom resource's fields may be of any type."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec

from gpuslice.api.meta import Condition, Object


class Owner(Object, frozen=True, kw_only=True):
    api_version: str = ""
    kind: str = ""
    spec: Any = None
    status: Any = None

    def __str__(self) -> str:
        return f"{self.kind} {self.metadata.name}"

    @property
    def reference(self) -> str:
        """Returns the object as kubectl takes it."""
        group = self.api_version.rpartition("/")[0]
        qualifier = f".{group}" * (self.kind == "Job" and group not in ("", "batch"))
        return f"{self.kind.lower()}{qualifier}/{self.metadata.name}"

    def field(self, path: str) -> Any:
        """Returns the field at a path such as `spec.runPolicy.suspend`, or None."""
        value: Any = {"spec": self.spec, "status": self.status}
        for key in path.split("."):
            value = value.get(key) if isinstance(value, dict) else None
        return value

    def number(self, path: str) -> int | None:
        return value if type(value := self.field(path)) is int else None

    def conditions(self) -> Iterator[Condition]:
        for each in found if isinstance(found := self.field("status.conditions"), list) else ():
            with suppress(msgspec.ValidationError):
                yield msgspec.convert(each, Condition)

    def condition(self, *types: str, status: str = "True") -> Condition | None:
        return next(
            (each for each in self.conditions() if each.type in types and each.status == status), None
        )
