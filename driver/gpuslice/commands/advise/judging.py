"""Decides which workloads get advice, and words it. No I/O: the command and the web page share it."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from gpuslice.accounting.pages import DAY, HOUR, OTHER
from gpuslice.api.meta import pod_option
from gpuslice.api.names import DRIVER, RANK_WEIGHTS, TOTAL_COMPUTE
from gpuslice.api.owners import is_rolling_out
from gpuslice.api.pod_options import gang_of
from gpuslice.api.resizing import Resize
from gpuslice.api.share import ALL_COMPUTE
from gpuslice.commands.advise.evidence import Evidence, evidence_of
from gpuslice.commands.advise.facts import Facts, Running, Workload, last_size, workloads_of
from gpuslice.commands.advise.programs import filling_program
from gpuslice.commands.advise.rows import Action, Advice, Change, Report, Size
from gpuslice.commands.advise.sizing import MIN_REFUSALS, Case, Verdict, is_unused, verdict_on
from gpuslice.commands.advise.templates import asked_by, step_for_later
from gpuslice.commands.diagnosis.pod_templates import Pod
from gpuslice.commands.diagnosis.words import format_age, join_names

MIN_HISTORY = 3600.0

# The pods of any other kind, such as a PyTorchJob, are taken to work together.
_INDEPENDENT = ("pod", "claim", "deployment", "replicaset", "statefulset", "daemonset", "job", "cronjob")


@dataclass(frozen=True)
class _Group:
    """The slices of a workload that have one size. It has none if it has ended."""

    workload: Workload
    size: Size
    slices: Sequence[Running]
    pods: Sequence[Pod]
    sizes: Collection[Size]
    """All the sizes that the workload has."""


def advise(
    facts: Facts, *, min_history: float = MIN_HISTORY, only: Collection[tuple[str, str]] | None = None
) -> Report:
    """Judges all workloads, or `only` those with these namespaces and names. `min_history` is in seconds."""
    found, left_out = list[tuple[Advice, Change | None]](), defaultdict[str, set[str]](set)
    workloads = [e for e in workloads_of(facts) if only is None or (e.namespace, e.name) in only]
    running = {(each.namespace, each.name) for each in workloads if each.running}
    for workload in workloads:
        shown = workload.name if facts.namespace else f"{workload.namespace}/{workload.name}"
        if workload.name == OTHER:
            left_out["too small to be recorded by name"].add(shown)
        elif workload.running or (
            (workload.namespace, workload.name) not in running and (only or _may_run_again(workload, facts))
        ):
            for group in _groups(workload, facts):
                outcome = _judge(group, facts, min_history)
                if not isinstance(outcome, str):
                    found.append(outcome)
                elif outcome and (workload.running or only):
                    left_out[outcome].add(shown)
                elif only:
                    left_out["the size suits what was measured"].add(shown)
    found.sort(key=lambda e: (not e[0].slices, -e[0].freed_gpus, e[0].namespace, e[0].workload))
    notes = [f"no advice for {join_names(names)}: {why}" for why, names in sorted(left_out.items())]
    changes = {index: change for index, (_, change) in enumerate(found) if change}
    return Report([row for row, _ in found], [*notes, *facts.notes], changes)


def _may_run_again(workload: Workload, facts: Facts) -> bool:
    last = workload.periods[-1]
    return last.start + last.length > facts.now - DAY or _next_pod(workload, facts) is not None


def _next_pod(workload: Workload, facts: Facts) -> Pod | None:
    kind, _, name = workload.name.partition("/")
    cron_job = facts.cron_jobs.get(f"{workload.namespace}/{name}") if kind == "cronjob" else None
    return cron_job.spec.job_template.spec.template if cron_job else None


def _groups(workload: Workload, facts: Facts) -> Iterator[_Group]:
    by_size = defaultdict[Size, list[Running]](list)
    for each in workload.running:
        by_size[each.size].append(each)
    for size, slices in by_size.items():
        yield _Group(workload, size, slices, [pod for each in slices for pod in each.pods], by_size.keys())
    if not by_size and (last := last_size(workload)):
        # Its template may have changed since it last ran.
        coming = _next_pod(workload, facts)
        by_age = sorted(workload.pods, key=lambda pod: pod.metadata.creation_timestamp or "")
        pods = [coming] if coming else by_age[-1:]
        size = (asked_by(pods[0], workload.namespace, facts.templates) if pods else None) or last
        yield _Group(workload, size, (), pods, [size])


def _judge(group: _Group, facts: Facts, min_history: float) -> tuple[Advice, Change | None] | str:
    """Returns a row, or else why there can be none, which is empty if the size is right."""
    size, evidence = group.size, evidence_of(group.workload, group.size)
    if any(each.is_mig for each in group.slices):
        return "the use of MIG instances is not measured"
    doubt = _doubt(group, evidence, facts.now, min_history)
    if not doubt and is_unused(evidence):
        unused = Verdict(size, ["It has not used its GPU."], ["Remove its claim, or stop it."])
        return _row(group, evidence, "release", unused, facts), None
    # The history does not say which replica was refused. The largest that was too small is the likeliest.
    larger = (e for e in group.sizes if size.memory_bytes < e.memory_bytes < evidence.lacked_memory)
    case = Case(
        size=size,
        evidence=evidence,
        device_memory=group.workload.device_memory,
        program=filling_program(group.pods),
        has_history=not doubt,
        is_refused=evidence.refusals >= MIN_REFUSALS and not any(larger),
        is_alike=len(group.sizes) == 1,
        has_rank_weights=any(pod_option(pod, TOTAL_COMPUTE) for pod in group.pods),
    )
    verdict = verdict_on(case)
    program = case.program
    fills = program and f"{program.name} fills whatever memory it is given, as {program.setting} says"
    if not verdict.reasons:
        ranks = case.has_rank_weights and f"the ranks' compute is set by {TOTAL_COMPUTE} and {RANK_WEIGHTS}"
        return doubt or fills or ranks or ""
    if size.whole and verdict.size != size and _spans_gpus(group):
        return "work that spans several whole GPUs needs them to itself"
    if fills and not verdict.steps:
        verdict.reasons.append(f"{fills}, so its peak does not show what it needs.")
    change = _change(group, verdict, keeps_memory=program is not None)
    if verdict.size != size:
        pod, claim = next(iter(group.pods), None), group.slices[0].claim if group.slices else None
        verdict.steps.append(step_for_later(pod, claim, size, verdict.size, facts.templates))
    return _row(group, evidence, _action(size, verdict.size), verdict, facts, change is not None), change


def _doubt(group: _Group, evidence: Evidence, now: int, min_history: float) -> str:
    """Returns why the history cannot be relied on, or nothing."""
    least, needed = min_history * 1000, format_age(min_history)
    if evidence.measured < least and any(each.figures.saved for each in group.workload.periods):
        return f"less than {needed} has been measured while it was not suspended"
    if group.workload.periods and not evidence.is_mostly_measured and _held_for(group.workload) >= least:
        return "most of the time was not measured"
    if evidence.measured < least or not evidence.is_mostly_measured:
        return f"less than {needed} has been measured"
    if evidence.measured_at_size < least or any(now - each.resized_at < least for each in group.slices):
        return f"less than {needed} has been measured at the present size"
    if now - group.workload.renewed_at < least or (group.slices and is_rolling_out(group.workload.pods)):
        return "the pods have been replaced too recently"
    return ""


def _held_for(workload: Workload) -> int:
    """Returns the least time for which it can have held its slices."""
    between = [each for each in workload.periods[1:-1] if not each.figures.saved]
    held = sum(each.figures.held for each in workload.periods) // max(1, len(workload.running))
    return max(held, sum(each.length for each in between))


def _spans_gpus(group: _Group) -> bool:
    workload = group.workload
    is_joint = workload.name.partition("/")[0] not in _INDEPENDENT
    if not group.slices:  # Only the history can tell, by more slice time than a period has.
        return is_joint or any(each.figures.measured_time > each.length * 1.1 for each in workload.periods)
    in_pod = Counter(pod.key for each in workload.running for pod in each.pods)
    has_gang = any(gang_of(pod) for pod in group.pods)
    return max(in_pod.values()) > 1 or has_gang or (is_joint and len(workload.running) > 1)


def _change(group: _Group, verdict: Verdict, *, keeps_memory: bool) -> Change | None:
    """Returns what can be done to the running slices, and adds a step for what cannot."""
    size, advised = group.size, verdict.size
    if not group.slices or advised == size:
        return None
    claims = {each.claim.key: each.claim for each in group.slices}
    results = [e for c in claims.values() if c.status.allocation for e in c.status.allocation.devices.results]
    obstacle = ""
    if size.whole and not size.limit:
        obstacle = "A whole GPU cannot be resized while it runs, so restart its pods with the new size."
    elif any(each.awaits_resize for each in group.slices):
        obstacle = "An earlier resize is still waiting, and is left in place."
    elif sum(each.driver == DRIVER for each in results) > len(group.slices):
        obstacle = "Its claim has other slices, which a resize would change too, so restart it instead."
    elif keeps_memory and advised.memory_bytes != size.memory_bytes:
        # If its container restarted in the smaller slice, it would take the old part of that.
        obstacle = "Its memory stays as it is until it is restarted with that setting."
    if obstacle:
        verdict.steps.append(obstacle)
        return None
    wanted = Resize(
        memory=advised.memory_bytes if advised.memory_bytes != size.memory_bytes else None,
        compute=advised.compute if advised.compute != size.compute and not advised.whole else None,
        limit=advised.limit if advised.limit != size.limit else None,
    )
    if suspended := {each.claim.key for each in group.slices if each.is_suspended}:
        verdict.steps.append("--apply leaves a suspended slice alone until it runs.")
    running = [claim for key, claim in claims.items() if key not in suspended]
    return Change(running, wanted) if running else None


def _action(size: Size, advised: Size) -> Action:
    steps = (
        advised.memory_bytes - size.memory_bytes,
        advised.compute - size.compute,
        (advised.limit or 0) - (size.limit or 0),
    )
    if min(steps) < 0:
        return "resize" if max(steps) > 0 else "shrink"
    return "grow" if max(steps) > 0 else "check"


def _charge(size: Size, device_memory: int) -> float:
    return min(1, max(size.memory_bytes / device_memory, size.compute / ALL_COMPUTE))


def _row(
    group: _Group, seen: Evidence, action: Action, verdict: Verdict, facts: Facts, resizable: bool = False
) -> Advice:
    workload, reasons = group.workload, verdict.reasons
    freed = sum(
        _charge(group.size, each.device.memory)
        - (0 if action == "release" else _charge(verdict.size, each.device.memory))
        for each in group.slices
        if not each.is_suspended  # It is charged nothing as it is.
    )
    if len(workload.running) > 1:
        reasons.append(f"The peaks are the highest among its {len(workload.running)} slices.")
    if not group.slices and facts.pods is not None:
        reasons.append("It is not running now.")
    if action in ("shrink", "resize", "release") and seen.measured < DAY - HOUR:
        reasons.append("Less than a day was measured, so a daily peak may be missing.")
    return Advice(
        namespace=workload.namespace,
        workload=workload.name,
        model=workload.model,
        slices=len(group.slices),
        action=action,
        size=group.size,
        advised=None if verdict.size == group.size else verdict.size,
        peak_memory_bytes=seen.peak_memory,
        peak_compute=seen.peak_compute,
        mean_compute=round(seen.mean_compute, 1),
        memory_refusals=seen.refusals,
        freed_gpus=round(freed, 4),
        measured_seconds=seen.measured // 1000,
        reasons=reasons,
        steps=verdict.steps,
        resizable=resizable,
    )
