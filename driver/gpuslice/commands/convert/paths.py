"""Names the places inside an object, and visits them."""

from collections.abc import Callable
from typing import Any

from gpuslice.commands.check.documents import MAX_DEPTH, too_deep

Path = tuple[str | int, ...]
Edit = Callable[[dict[str, Any], Path], dict[str, Any]]


def spell(path: Path) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path)[1:][:300] or "it"


def edited(value: Any, edit: Edit, origin: str, path: Path = ()) -> Any:
    """Returns a copy in which each mapping is replaced by its `edit`, the outer ones first.

    The object's own metadata and status are copied as they are. Raises `BadInput` if it is nested too deeply.
    """
    if len(path) > MAX_DEPTH:
        raise too_deep(origin)
    if isinstance(value, list):
        return [edited(item, edit, origin, (*path, at)) for at, item in enumerate(value)]
    if not isinstance(value, dict):
        return value
    if path[:1] not in (("status",), ("metadata",)):
        value = edit(value, path)
    return {key: edited(item, edit, origin, (*path, key)) for key, item in value.items()}
