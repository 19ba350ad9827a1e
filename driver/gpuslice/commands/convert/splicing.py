"""Edits YAML text until it means something else, and touches no more of it than it must.

Round-trip libraries load and dump: they indent all alike, join folded lines, and drop the comments next to a
key that is removed. So the parser says where each value stands, and this cuts and inserts there.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import yaml

from gpuslice.commands.check.documents import Document, Written, key_text, unquoted
from gpuslice.commands.convert.yaml_style import Style, flow, is_nested

_MERGE = "<<"
_COMMENT = re.compile(r"(?<!\S)#[^\r\n]*")
_DASH = re.compile(r"(?:\A|\n *)(-)\s")
_BLANK_LINE = re.compile(r"\n[ \t\r]*(?=\n)")
_WORD = re.compile(r"\w[\w.]*")
_LONGEST_FLOW = 60

_Span = tuple[Written, Written]  # A mapping's key and value, or a sequence's item twice.


class Splicer:
    """Edits the text of YAML documents, which ends with a newline.

    Give it every document in order, because an edit under an anchor changes what its aliases mean. It removes
    and adds the keys of mappings, adds to the end of sequences, and writes a shortened sequence afresh.
    """

    def __init__(self, text: str) -> None:
        self._text, self._style = text, Style.of(text)
        self._newline = "\r\n" if text[: text.find("\n") + 1].endswith("\r\n") else "\n"
        self._cuts: list[tuple[int, int, str]] = []
        self._anchors: dict[str | None, Any] = {}
        self._edited_to = 0

    def result(self) -> str:
        pieces, done = [], 0
        for start, end, new in sorted(self._cuts, key=lambda cut: cut[:2]):
            pieces += [self._text[done:start], new.replace("\n", self._newline)]
            done = end
        return "".join(pieces) + self._text[done:]

    def edit(self, document: Document, wanted: Any, before: Iterable[dict[str, Any]]) -> None:
        """Edits a document to mean `wanted`, and inserts the new documents `before` it."""
        assert document.written
        at = document.start
        for new in before:
            lines = _joined(self._style.block(new, 0))
            if self._text.startswith(("---", "%"), at):
                self._cut(at, at, f"---\n{lines}" + "...\n" * self._text.startswith("%", at))
            else:  # The comments just above it are its own, and those above a blank line are the file's.
                blank = [each.end() + 1 for each in _BLANK_LINE.finditer(self._text, self._edited_to, at)]
                top = max(blank, default=self._line_start(at) if self._edited_to else 0)
                self._cut(top, top, f"{lines}---\n")
        self._edit(document.written, wanted, None)
        self._edited_to = document.written.end

    def _edit(self, node: Written, wanted: Any, parent: Written | None) -> None:
        """Edits a value to mean `wanted`.

        `parent` is the value's key, the value itself if it is an item, or None in a flow collection.
        """
        if isinstance(node.event, yaml.AliasEvent):
            if node.event.anchor not in self._anchors or self._anchors[node.event.anchor] != wanted:
                self._write_out(node, wanted, parent)
            return
        if isinstance(node.event, yaml.ScalarEvent):
            if node.value != wanted:
                if not self._replace_words(node, wanted):
                    self._write_out(node, wanted, parent)
                self._forget(node)
                return
        elif isinstance(node.value, dict):
            self._edit_mapping(node, wanted)
        else:
            for item, its in zip(node.parts, wanted, strict=False):
                self._edit(item, its, None if node.event.flow_style else item)
            self._change(node, [(item, item) for item in node.parts], set(), wanted[len(node.parts) :])
        if node.event.anchor:
            self._anchors[node.event.anchor] = wanted

    def _edit_mapping(self, node: Written, wanted: dict[str, Any]) -> None:
        spans = list(zip(node.parts[::2], node.parts[1::2], strict=True))
        own = {key_text(key.value) for key, _ in spans} - {_MERGE}
        merged: dict[str, Any] = {}
        gone, afresh = set(), set()
        for at, (key, value) in enumerate(spans):
            name = key_text(key.value)
            if name == _MERGE and (inherited := self._inherit(value, wanted, own)) is not None:
                merged = inherited | merged
            elif name != _MERGE and name in wanted and not _is_shortened(value, wanted[name]):
                self._edit(key, key.value, None)
                self._edit(value, wanted[name], None if node.event.flow_style else key)
            else:
                gone.add(at)
                afresh |= {name} & wanted.keys()
                self._forget(key, value)
        added = {
            name: value
            for name, value in wanted.items()
            if name in afresh or (name not in own and (name not in merged or merged[name] != value))
        }
        self._change(node, spans, gone, added)

    def _inherit(self, node: Written, wanted: dict[str, Any], own: set[str]) -> dict[str, Any] | None:
        """Returns what a `<<` gives from now on, or None if it must go, as a merged key cannot be unset."""
        parts = node.parts if isinstance(node.event, yaml.SequenceStartEvent) else [node]
        gives = []
        for part in parts:
            if isinstance(part.event, yaml.AliasEvent):
                given = self._anchors.get(part.event.anchor)
            else:
                kept = part.value.keys() & wanted.keys()
                given = {
                    name: it if name in own else wanted[name]
                    for name, it in part.value.items()
                    if name in kept
                }
            if not isinstance(given, dict) or not given.keys() <= wanted.keys():
                return None
            gives.append(given)
        self._edit(node, gives if parts is node.parts else gives[0], None)
        return {name: value for given in reversed(gives) for name, value in given.items()}

    def _forget(self, *nodes: Written) -> None:
        for node in nodes:
            if not isinstance(node.event, yaml.AliasEvent):
                self._anchors.pop(node.event.anchor, None)
                self._forget(*node.parts)

    def _replace_words(self, node: Written, wanted: Any) -> bool:
        """Edits text that differs only in some words, so that it keeps its quotes and its lines."""
        if not (isinstance(node.value, str) and isinstance(wanted, str)):
            return False
        written = list(_WORD.finditer(self._text, node.start, node.end))
        if _WORD.split(node.value) != _WORD.split(wanted) or _WORD.findall(node.value) != [
            each[0] for each in written
        ]:
            return False
        if not written or not isinstance(unquoted(wanted), str):
            return False
        for old, new in zip(written, _WORD.findall(wanted), strict=True):
            if old[0] != new:
                self._cut(old.start(), old.end(), new)
        return True

    def _write_out(self, node: Written, wanted: Any, parent: Written | None) -> None:
        # A block scalar takes in the end of its last line.
        line = flow(wanted) + "\n" * (node.start < node.end and self._text[node.end - 1] == "\n")
        if parent is None or len(line) <= _LONGEST_FLOW or not is_nested(wanted):
            self._cut(node.start, node.end, " " * (node.start == node.end) + line)
        elif parent is node:
            self._cut(node.start, node.end, _joined(self._style.block(wanted, _column(node))).strip())
        else:
            lines = self._style.block(wanted, _column(parent) + self._style.depth(wanted))
            start = node.start - (self._text[node.start - 1] == " ")
            self._cut(start, node.end, "\n" + _joined(lines).rstrip())

    def _change(self, node: Written, spans: Sequence[_Span], gone: set[int], added: Any) -> None:
        """Removes the entries at the positions `gone`, but not their comments, and puts `added` last."""
        if not gone and not added:
            return
        if node.event.flow_style:
            self._change_flow(node, spans, gone, added)
            return
        dash = isinstance(added, list) and _DASH.search(self._text[node.start : node.parts[0].start + 1])
        at = node.start + dash.start(1) if dash else node.parts[0].start
        margin = " " * (at - self._line_start(at))
        for key, value in (spans[index] for index in gone):
            start, end = self._line_start(key.start), self._line_end(value.end)
            opener = self._text[start : key.start].rstrip()  # The dash, if this is an item's first key.
            comments = (margin + each for each in self._comments(key.start, end, key, value))
            self._cut(start, end, _joined([*filter(None, [opener]), *comments]))
        lines = list(self._style.block(added, len(margin)))
        end = self._line_end(node.end)
        self._cut(end, end, _joined(lines or [margin + "{}"] * (len(gone) == len(spans))))

    def _change_flow(self, node: Written, spans: Sequence[_Span], gone: set[int], added: Any) -> None:
        column = _column(spans[0][0]) if spans else 0
        new_line = "\n" + " " * column
        last_kept = max(set(range(len(spans))) - gone, default=-1)
        for at in gone:  # Each takes the comma after it, or after the last that stays, the one before.
            if at < last_kept:
                start, end = spans[at][0].start, spans[at + 1][0].start
            else:
                start, end = spans[at - 1][1].end if at else spans[0][0].start, spans[at][1].end
            self._cut(
                start, end, "".join(f" {each}{new_line}" for each in self._comments(start, end, *spans[at]))
            )
        if added:
            one_a_line = spans and not self._text[spans[0][0].start - column : spans[0][0].start].strip()
            comma = "," + (new_line if one_a_line else " ") if last_kept >= 0 else ""
            end = spans[-1][1].end if spans else node.end - 1
            self._cut(end, end, comma + flow(added)[1:-1])

    def _comments(self, start: int, end: int, *nodes: Written) -> Iterator[str]:
        for leaf in _leaves(nodes):
            yield from _COMMENT.findall(self._text, start, leaf.start)
            start = leaf.end
        yield from _COMMENT.findall(self._text, start, end)

    def _cut(self, start: int, end: int, new: str) -> None:
        self._cuts.append((start, end, new))

    def _line_start(self, at: int) -> int:
        return self._text.rfind("\n", 0, at) + 1

    def _line_end(self, at: int) -> int:
        """Returns the offset after the line's newline. A block scalar ends there already."""
        return self._text.index("\n", at - 1) + 1


def _is_shortened(node: Written, wanted: Any) -> bool:
    return isinstance(node.event, yaml.SequenceStartEvent) and len(wanted) < len(node.parts)


def _leaves(nodes: Iterable[Written]) -> Iterator[Written]:
    for node in nodes:
        yield from _leaves(node.parts) if node.parts else [node]


def _column(node: Written) -> int:
    return int(node.event.start_mark.column)


def _joined(lines: Iterable[str]) -> str:
    return "".join(f"{line}\n" for line in lines)
