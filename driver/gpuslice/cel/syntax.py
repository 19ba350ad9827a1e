"""From text to a tree, with cel-python's grammar.

That grammar lacks optional syntax and trailing commas, and its literals are looser than Kubernetes', so we
amend it. The tree is built as the parser reduces, so no depth of nesting can overflow the stack here.
"""

import importlib.util
import math
import re
from functools import cache
from pathlib import Path
from typing import Any

import lark
from lark import Token

from gpuslice.cel import tree
from gpuslice.cel.errors import Rejected, shown
from gpuslice.cel.macros import call, method
from gpuslice.cel.tree import Node
from gpuslice.cel.values import INT_MAX, INT_MIN, UINT_MAX, Uint

MAX_BYTES = 10 * 1024
MAX_DEPTH = 250

_AMENDMENTS = r"""
%override relation_in : relation _IN
%override unary       : member | NOT+ member | MINUS+ member
%override member_dot  : member "." [OPTIONAL] IDENT
%override member_index: member "[" [OPTIONAL] expr "]"
%override list_lit    : "[" [item ("," item)*] [","] "]"
%override map_lit     : "{" [pair ("," pair)*] [","] "}"
%override literal     : UINT_LIT | FLOAT_LIT | INT_LIT | TEXT
item                  : [OPTIONAL] expr
pair                  : [OPTIONAL] expr ":" expr

NOT: "!"
MINUS: "-"
OPTIONAL: "?"
_IN: /in\b/
%override FLOAT_LIT.4: /-?([0-9]*\.[0-9]+([eE][+-]?[0-9]+)?|[0-9]+[eE][+-]?[0-9]+)/
%override UINT_LIT.3: /(0x[0-9a-fA-F]+|[0-9]+)[uU]/
%override INT_LIT.2: /-?(0x[0-9a-fA-F]+|[0-9]+)/
TEXT.2: /[bB]?[rR](?P<raw3>"{3}|'{3})[\s\S]*?(?P=raw3)/
      | /[bB]?[rR](?!"{3}|'{3})(?P<raw>["'])[^\r\n]*?(?P=raw)/
      | /[bB]?(?P<quote3>"{3}|'{3})(\\[\s\S]|[^\\])*?(?P=quote3)/
      | /[bB]?(?!"{3}|'{3})(?P<quote>["'])(\\.|[^\\\r\n])*?(?P=quote)/
"""
_CONSTANTS = {"true": True, "false": False, "null": None}
_RESERVED = re.compile(
    "as|break|const|continue|else|for|function|if|import|in|let|loop|package|namespace|return|var|void|while"
)
_ESCAPE = re.compile(r"\\([0-3][0-7]{2}|[xX][0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)", re.DOTALL)
_ESCAPED = dict(zip("abfnrtv\\'\"`?", "\a\b\f\n\r\t\v\\'\"`?", strict=True))
_OPERATORS = {
    "relation": {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!=", "in": "in"},
    "addition": {"add": "+", "sub": "-"},
    "multiplication": {"mul": "*", "div": "/", "mod": "%"},
}
# What people type from habit in other languages.
_HABITS = {
    "=": "==", "===": "==", "!==": "!=", "<>": "!=", "=~": ".matches(...)", "&": "&&", "|": "||",
    "and": "&&", "or": "||", "AND": "&&", "OR": "||", "“": '"', "”": '"', "\u2018": "'", "\u2019": "'",
}  # fmt: skip


def parse(expression: str) -> Node:
    """Raises `Rejected`."""
    if len(expression.encode(errors="replace")) > MAX_BYTES:
        raise Rejected(f"it is longer than {MAX_BYTES} bytes: split it into several selectors", 0)
    try:
        root: Any = _parser().parse(expression)
    except lark.UnexpectedInput as error:
        at_end = isinstance(error, lark.UnexpectedToken) and error.token.type == "$END"
        raise _syntax_error(expression, len(expression) if at_end else error.pos_in_stream or 0) from None
    level: list[Node] = [root]
    for _ in range(MAX_DEPTH):
        level = [child for node in level for child in tree.children(node)]
    if level:
        raise Rejected(f"it is nested more than {MAX_DEPTH} deep: flatten it", level[0].at)
    assert isinstance(root, Node)
    return root


def _syntax_error(expression: str, at: int) -> Rejected:
    if not expression.strip():
        return Rejected("it is empty: write a condition on device", 0)
    if at == len(expression):
        return Rejected(
            "syntax error, it ends too soon: close every bracket and finish the last operator", at
        )
    start = len(expression[:at].rstrip("=!<"))
    word = re.match(r"[=!<>~]+|\w+|.", expression[start:], re.DOTALL)
    found = word[0] if word else ""
    if found in _HABITS:
        return Rejected(f"syntax error at {found}: write {_HABITS[found]}", start)
    if expression[at] in "\"'":
        return Rejected(
            "syntax error at a quote: close the string on its line, or put an operator before it", at
        )
    if re.search(r"[0-9]$", expression[:at]) and re.match(r"[KMGTPE]i?B?\b", found):
        return Rejected('syntax error at a unit: write an amount as quantity("40Gi")', at)
    return Rejected(f"syntax error at {shown(found)}", start)


@cache
def _parser() -> lark.Lark:
    package = importlib.util.find_spec("celpy")  # Importing it would cost more than all the rest.
    assert package is not None and package.origin is not None
    grammar = Path(package.origin).with_name("cel.lark").read_text(encoding="utf-8")
    return lark.Lark(
        grammar + _AMENDMENTS, start="expr", parser="lalr", maybe_placeholders=True, transformer=_Builder()
    )


def _at(token: Token) -> int:
    return token.start_pos or 0


def _text(token: Token) -> str | bytes:
    prefix = token[: len(token) - len(token.lstrip("bBrR"))].lower()
    quoted = token[len(prefix) :].replace("\r\n", "\n").replace("\r", "\n")
    quotes = 3 if quoted[:3] in ('"""', "'''") else 1
    body = quoted[quotes:-quotes]
    if "b" in prefix:  # One character for each byte, until the escapes are done.
        body = body.encode(errors="replace").decode("latin-1")

    def unescape(found: re.Match[str]) -> str:
        code = found[1]
        if code in _ESCAPED:
            return _ESCAPED[code]
        if len(code) > 1 and not ("b" in prefix and code[0] in "uU"):
            number = int(code, 8) if code[0].isdigit() else int(code[1:], 16)
            if number < 0xD800 or 0xE000 <= number <= 0x10FFFF:
                return chr(number)
        raise Rejected(
            f'\\{code} is not an escape: double the backslash, or write a raw string, r"..."', _at(token)
        )

    text = body if "r" in prefix else _ESCAPE.sub(unescape, body)
    return text.encode("latin-1") if "b" in prefix else text


def _number(token: Token) -> int | float:
    if token.type == "FLOAT_LIT":
        if math.isfinite(float(token)):
            return float(token)
    elif len(token.lstrip("-0x")) <= 21:
        number = int(re.sub(r"^(-?)0+(?=[0-9])", r"\1", token).rstrip("uU"), 0)
        if token.type == "UINT_LIT" and number <= UINT_MAX:
            return Uint(number)
        if token.type == "INT_LIT" and INT_MIN <= number <= INT_MAX:
            return number
    raise Rejected(f"{shown(str(token))} does not fit in 64 bits", _at(token))


def _identifier(token: Token) -> str:
    if _RESERVED.fullmatch(token) or token in _CONSTANTS:
        raise Rejected(f"{token} is a reserved word: choose another name", _at(token))
    return str(token)


def _field(token: Token) -> str:
    if token == "in" or token in _CONSTANTS:
        raise Rejected(f'{token} cannot follow a dot: write ["{token}"]', _at(token))
    return str(token)


def _chain(decisive: bool, left: Node | None, right: Node) -> Node:
    if left is None:
        return right
    before = left.operands if isinstance(left, tree.Logic) and left.decisive is decisive else (left,)
    return tree.Logic(left.at, decisive, (*before, right))


@lark.v_args(inline=True)
class _Builder(lark.Transformer[Token, Node]):
    """One method for each rule of the grammar, given that rule's parts."""

    def __default__(self, rule: str, parts: list[Any], _: object) -> Any:
        family, _, operator = rule.partition("_")
        if family not in _OPERATORS:
            return lark.Tree(rule, parts)  # One of lark's own, for a repetition, which it will splice.
        if operator:
            return _OPERATORS[family][operator], parts[0]
        if parts[0] is None:
            return parts[1]
        (symbol, left), right = parts
        return tree.Call(left.at, symbol, (left, right))

    def expr(self, condition: Node, then: Node | None, otherwise: Node) -> Node:
        return condition if then is None else tree.Choice(condition.at, condition, then, otherwise)

    def conditionalor(self, left: Node | None, right: Node) -> Node:
        return _chain(True, left, right)

    def conditionaland(self, left: Node | None, right: Node) -> Node:
        return _chain(False, left, right)

    def unary(self, *parts: Any) -> Node:
        *signs, operand = parts
        return tree.Call(_at(signs[0]), str(signs[0]), (operand,)) if len(signs) % 2 else self.member(operand)

    def member(self, node: Node) -> Node:
        return node

    primary = paren_expr = member

    def member_dot(self, operand: Node, optional: Token | None, field: Token) -> Node:
        return tree.Select(_at(field), operand, _field(field), optional is not None)

    def member_dot_arg(self, receiver: Node, name: Token, arguments: tuple[Node, ...] | None) -> Node:
        return method(_at(name), receiver, _field(name), arguments or ())

    def member_index(self, operand: Node, optional: Token | None, key: Node) -> Node:
        return tree.Index(key.at, operand, key, optional is not None)

    def member_object(self, operand: Node, _: object) -> Node:
        raise Rejected("a selector cannot build messages: put an operator before the {", operand.at)

    def ident(self, name: Token) -> Node:
        if name in _CONSTANTS:
            return tree.Literal(_at(name), _CONSTANTS[name])
        return tree.Name(_at(name), _identifier(name))

    def dot_ident(self, name: Token) -> Node:
        return tree.Name(_at(name), _identifier(name))

    def ident_arg(self, name: Token, arguments: tuple[Node, ...] | None) -> Node:
        return call(_at(name), _identifier(name), arguments or ())

    dot_ident_arg = ident_arg

    def exprlist(self, *nodes: Node) -> tuple[Node, ...]:
        return nodes

    def item(self, optional: Token | None, value: Node) -> tree.Entry:
        return tree.Entry(None, value, optional is not None)

    def pair(self, optional: Token | None, key: Node, value: Node) -> tree.Entry:
        return tree.Entry(key, value, optional is not None)

    def list_lit(self, *entries: tree.Entry | None) -> Node:
        return tree.Collection(entries[0].value.at if entries[0] else 0, False, tuple(filter(None, entries)))

    def map_lit(self, *entries: tree.Entry | None) -> Node:
        return tree.Collection(entries[0].value.at if entries[0] else 0, True, tuple(filter(None, entries)))

    def literal(self, token: Token) -> Node:
        return tree.Literal(_at(token), _text(token) if token.type == "TEXT" else _number(token))
