"""The functions and operators of Kubernetes' CEL environment. Importing a module declares its own."""

from gpuslice.cel.library import (
    amounts,
    conversions,
    formatting,
    lists,
    network,
    operators,
    patterns,
    strings,
    times,
    validators,
)
from gpuslice.cel.library.overloads import FUNCTIONS

__all__ = [
    "FUNCTIONS",
    "amounts",
    "conversions",
    "formatting",
    "lists",
    "network",
    "operators",
    "patterns",
    "strings",
    "times",
    "validators",
]
