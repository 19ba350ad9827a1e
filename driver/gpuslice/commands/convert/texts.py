"""Converts the text of one file. What needs no change comes out as it went in."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from gpuslice.api.errors import BadInput
from gpuslice.commands.check.documents import Document, parse_documents
from gpuslice.commands.check.manifests import objects_in
from gpuslice.commands.convert.objects import Finding, Moved, convert_document
from gpuslice.commands.convert.splicing import Splicer
from gpuslice.manifests.conversion.extended_resources import mapping
from gpuslice.manifests.conversion.pods import Options

MAX_EDITED = 16 << 20
"""The most characters of YAML that are edited.

Knowing where each value is takes a hundred times as many bytes.
"""

_INDENT = re.compile(r"\n([ \t]*)")
_LONE_RETURN = re.compile(r"\r(?!\n)")


@dataclass(frozen=True, slots=True)
class Rewritten:
    text: str
    is_json: bool
    findings: list[Finding]


@dataclass(frozen=True, slots=True)
class _Change:
    document: Document
    wanted: Any
    templates: list[dict[str, Any]]


def convert_text(text: str, name: str, options: Options, moved: Moved | None = None) -> Rewritten:
    """Converts a file's text, and parses the result again before trusting it. Raises `BadInput`.

    Give `moved` if other files are converted along with this one.
    """
    # kubectl ends the last line too, which shows in a block scalar.
    whole = _LONE_RETURN.sub("\n", text)
    whole += "" if whole.endswith("\n") else "\r\n" if "\r\n" in whole else "\n"
    documents = parse_documents(whole, name, layout=len(whole) <= MAX_EDITED)
    is_json = bool(documents) and documents[0].end > 0
    present = {_key(each.data): each.data for each in documents if _is_template(each.data)}
    moved = moved or Moved.among((each.data for each in documents), options)
    changes, findings = [], []
    for document in documents:
        wanted, found = convert_document(document.data, document.origin, options, moved)
        changes.append(_Change(document, wanted, list(_new_templates(found, present))))
        findings += found
    if all(each.wanted == each.document.data for each in changes):
        return Rewritten(text, is_json, findings)
    return Rewritten(
        _as_json(whole, changes) if is_json else _as_yaml(whole, name, changes), is_json, findings
    )


def _is_template(data: Any) -> bool:
    return isinstance(data, dict) and data.get("kind") == "ResourceClaimTemplate"


def _key(template: dict[str, Any]) -> tuple[str, str]:
    metadata = mapping(template, "metadata")
    return str(metadata.get("namespace") or ""), str(metadata.get("name"))


def _new_templates(findings: list[Finding], present: dict[tuple[str, str], Any]) -> Iterator[dict[str, Any]]:
    for finding in findings:
        for name, template in finding.templates.items():
            there = present.setdefault(_key(template), template)
            if there is template:
                yield template
            elif there.get("spec") != template["spec"]:
                raise BadInput(
                    f"{finding}: the file has another ResourceClaimTemplate {name}: rename that one"
                )


def _as_yaml(text: str, name: str, changes: Sequence[_Change]) -> str:
    if len(text) > MAX_EDITED:
        raise BadInput(
            f"{name} is too large to edit, at over {MAX_EDITED >> 20} MiB: split it, or give it as JSON"
        )
    splicer = Splicer(text)
    for change in changes:
        splicer.edit(change.document, change.wanted, change.templates)
    result = splicer.result()
    try:
        read = [each.data for each in parse_documents(result, name)]
    except BadInput:
        read = []
    if read != [data for change in changes for data in (*change.templates, change.wanted)]:
        raise BadInput(
            f"{name}: its YAML is laid out in a way that cannot be edited safely: write the containers' "
            "resources as plain `key: value` lines"
        )
    return result


def _as_json(text: str, changes: Sequence[_Change]) -> str:
    """Returns the changed JSON. A file of one value stays one value, so an object becomes a List."""
    pieces, done, newline = [], 0, "\r\n" if "\r\n" in text else "\n"
    for change in (each for each in changes if each.wanted != each.document.data):
        document, values = change.document, [*change.templates, change.wanted]
        if change.templates and len(changes) == 1:
            values = [_with_templates(change.wanted, change.templates, document.origin)]
        old = text[document.start : document.end]
        indent = _INDENT.search(old)
        new = "\n".join(
            json.dumps(each, indent=indent[1] if indent else None, ensure_ascii=old.isascii())
            for each in values
        )
        pieces += [text[done : document.start], new.replace("\n", newline)]
        done = document.end
    return "".join(pieces) + text[done:]


def _with_templates(data: Any, templates: list[dict[str, Any]], origin: str) -> Any:
    if isinstance(data, list):
        return templates + data
    if data.get("kind") == "List":
        return data | {"items": [*templates, *objects_in(data["items"], origin)]}
    return {"apiVersion": "v1", "kind": "List", "items": [*templates, *objects_in(data, origin)]}
