"""Defines the outcome of a drain. This is also the command's JSON: add keys, but change none."""

from typing import Literal

import msgspec


class GpuState(msgspec.Struct, frozen=True):
    name: str
    uuid: str
    # "in service", or an outage's state, with its message unless it is the drain itself.
    state: str
    message: str = ""


class Outcome(msgspec.Struct, frozen=True, kw_only=True):
    node: str
    result: Literal["done", "timeout", "dry-run"]
    gpus: list[GpuState]
    # Pods, as namespace/name.
    evicted: list[str]
    remaining: list[str]
    # Those of `remaining` that show no process on the GPU, and yet need it to resume.
    suspended: list[str]
    message: str = ""
