"""Holds the rules that turn evidence into a size. No I/O. docs/reference/usage.md states them."""

import math
from dataclasses import dataclass, field

from gpuslice.api.quantity import MIB
from gpuslice.api.share import ALL_COMPUTE
from gpuslice.commands.advise.evidence import Evidence
from gpuslice.commands.advise.programs import Program
from gpuslice.commands.advise.rows import Size

GIB = 1 << 30
MIN_REFUSALS = 3

_HEADROOM = 1.2
_SAMPLED_HEADROOM = 1.3  # Without the shim, a peak between two readings is missed.
_LEAST_HEADROOM = GIB // 2
_FAR = 1.5
_FAR_MEMORY, _FAR_COMPUTE = GIB, 10
_COMPUTE_STEP = 5
_BURSTS = 2  # A guarantee covers this many times the busiest hour. Shorter bursts can borrow.
_AT_LIMIT = 0.9
_LESS_THAN_A_CONTEXT = 256 * MIB


@dataclass(frozen=True)
class Case:
    size: Size
    evidence: Evidence
    device_memory: int | None
    program: Program | None
    has_history: bool
    is_refused: bool
    """Whether it keeps being refused memory."""
    is_alike: bool
    """Whether all the workload's slices have this size, so that their mean says something of each."""
    has_rank_weights: bool


@dataclass
class Verdict:
    """Without reasons, there is no advice. With reasons and the same size, no size would help."""

    size: Size
    reasons: list[str] = field(default_factory=list)
    steps: list[str] = field(default_factory=list)


def is_unused(evidence: Evidence) -> bool:
    ran = evidence.peak_compute or evidence.busiest_hour or evidence.wanted_memory
    return not ran and evidence.peak_memory < _LESS_THAN_A_CONTEXT


def verdict_on(case: Case) -> Verdict:
    size, verdict = case.size, Verdict(case.size)
    memory = _memory(case, verdict)
    if memory >= (case.device_memory or math.inf) or (size.whole and memory == size.memory_bytes):
        verdict.size = size if size.whole else Size(memory, ALL_COMPUTE, size.limit and ALL_COMPUTE, True)
        return verdict
    compute, limit = size.compute, size.limit
    if case.has_history and not case.has_rank_weights:
        compute, limit = _compute(case, verdict), _limit(case, verdict)
    if size.whole and limit:
        compute = min(compute, limit)
    if size.whole and compute == ALL_COMPUTE:  # It would be charged the same, and leave room for nobody.
        return Verdict(size)
    verdict.size = Size(memory, compute, limit and max(limit, compute))
    return verdict


def in_gib(memory: int) -> str:
    return f"{memory / GIB:.1f}Gi"


def _memory(case: Case, verdict: Verdict) -> int:
    seen, has, program = case.evidence, case.size.memory_bytes, case.program
    if case.is_refused:
        return _after_refusals(case, verdict)
    sampled = case.size.whole and not case.size.limit
    enough = _with_headroom(max(seen.peak_memory, seen.wanted_memory), sampled=sampled)
    if not case.has_history or seen.refusals or has < enough * _FAR or has - enough < _FAR_MEMORY:
        return has
    verdict.reasons.append(f"Its memory peaked at {in_gib(seen.peak_memory)} of {in_gib(has)}.")
    if program:
        verdict.steps.append(
            f"{program.name} takes a part of whatever it is given, so set {program.setting} to let it take "
            f"{in_gib(seen.peak_memory)} of the new size."
        )
    return enough


def _after_refusals(case: Case, verdict: Verdict) -> int:
    seen, has, program = case.evidence, case.size.memory_bytes, case.program
    verdict.reasons.append(
        f"It was refused memory {seen.refusals} times in a day, wanting {in_gib(seen.lacked_memory)}."
    )
    if program:
        verdict.steps.append(
            f"{program.name} would fill a larger slice too, so first leave more free with {program.setting}."
        )
        return has
    if case.size.whole or seen.lacked_memory > (case.device_memory or math.inf):
        verdict.steps.append("That is more than this GPU has: make it use less, or choose a larger model.")
        return has
    enough = _with_headroom(seen.lacked_memory, sampled=False)
    return min(enough, case.device_memory or enough)


def _with_headroom(peak: int, *, sampled: bool) -> int:
    least = max(peak * (_SAMPLED_HEADROOM if sampled else _HEADROOM), peak + _LEAST_HEADROOM)
    return _up_to(least, GIB if least > 2 * GIB else GIB // 4)


def _compute(case: Case, verdict: Verdict) -> int:
    seen, has = case.evidence, case.size.compute
    mean = seen.mean_compute
    if case.is_alike and mean >= has * _FAR and mean - has >= _FAR_COMPUTE:
        verdict.reasons.append(
            f"It uses {mean:.0f}% of the GPU's time on a guarantee of {has}%, so neighbours can slow it."
        )
        return _up_to(mean, _COMPUTE_STEP)
    needed = max(min(seen.peak_compute, _BURSTS * seen.busiest_hour) * _HEADROOM, mean, 1)
    enough = min(_up_to(needed, _COMPUTE_STEP), ALL_COMPUTE)
    is_far = has >= enough * _FAR and has - enough >= _FAR_COMPUTE
    if not is_far:
        return has
    verdict.reasons.append(
        f"It used at most {min(seen.busiest_hour, seen.peak_compute or 100):.0f}% of the GPU's time over an "
        f"hour, and {seen.peak_compute}% over 10 s."
        if seen.peak_compute or seen.busiest_hour
        else "It ran no kernel."
    )
    return enough


def _limit(case: Case, verdict: Verdict) -> int | None:
    limit, mean = case.size.limit, case.evidence.mean_compute
    # A mean well above the limit is from before the limit was set.
    if limit and limit < ALL_COMPUTE and case.is_alike and _AT_LIMIT * limit <= mean <= limit / _AT_LIMIT:
        verdict.reasons.append(f"It sits at its limit of {limit}% of the GPU's time.")
        return min(2 * limit, ALL_COMPUTE)
    return limit


def _up_to(amount: float, step: int) -> int:
    return math.ceil(round(amount / step, 6)) * step
