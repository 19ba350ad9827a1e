"""Defines the command `gpuslice why`."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Annotated

import typer

from gpuslice.cli import completion, options, terminal
from gpuslice.cli.interrupts import run_async

if TYPE_CHECKING:
    from gpuslice.commands.why.answer import AllocatedDevice, Answer, QueueFigures

app = typer.Typer()

_INDENT = 10
_QUEUE_FIGURES = ("guarantee", "limit", "used", "borrowed")


@app.command("why")
def why(
    names: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="POD | KIND/NAME",
            help="The pod to explain, or what owns the pods, such as job/train or deploy/web. Without it, "
            "every GPU pod that has not started, or whose CUDA call waits, gets one line.",
            autocompletion=completion.targets,
            show_default=False,
        ),
    ] = None,
    namespace: options.Namespace = None,
    all_namespaces: options.AllNamespaces = False,
    as_json: options.AsJson = False,
    kubeconfig: options.Kubeconfig = None,
    context: options.Context = None,
) -> None:
    """Explain why a pod, a Job or the like is waiting, is suspended or was evicted, and how to fix it.

    Exits with 0 if nothing has a problem, and with 1 otherwise.
    """

    import msgspec

    from gpuslice.commands.diagnosis.reader import ClusterReader
    from gpuslice.commands.targets.arguments import read_targets
    from gpuslice.commands.why.lookup import explain_targets, explain_waiting_pods

    targets = read_targets(names) if names else []

    async def ask() -> tuple[list["Answer"], str]:
        async with options.connect_to_cluster(kubeconfig, context, namespace, all_namespaces) as (
            client,
            where,
        ):
            if not targets:
                return await explain_waiting_pods(ClusterReader(client), where), where
            return await explain_targets(ClusterReader(client), where, targets), where

    answers, where = run_async(ask())
    if as_json:
        is_one_pod = len(targets) == 1 and not targets[0].is_owner
        terminal.say_json(msgspec.to_builtins(answers[0] if is_one_pod else answers))
    elif targets:
        for _, together in groupby(answers, lambda each: each.owner or each.pod):
            _say_together(list(together))
    elif answers:
        rows = ([each.namespace, each.pod, each.reason, each.summary] for each in answers)
        skip = 1 if where else 0
        terminal.say_table(["NAMESPACE", "POD", "REASON", "WHY"][skip:], (row[skip:] for row in rows))
    else:
        terminal.note(f"no GPU pod is pending in {f'namespace {where}' if where else 'any namespace'}")
    if not all(each.ok for each in answers):
        raise typer.Exit(1)


def _say_together(answers: Sequence["Answer"]) -> None:
    """Prints the answers about one owner, or one pod. Pods with the same answer get it once."""
    from gpuslice.commands.diagnosis.words import pluralize
    from gpuslice.commands.why.alike import group_alike

    states = Counter(each.state for each in answers if each.pod)
    if answers[0].owner and states:
        counts = ", ".join(f"{count} {state}" for state, count in states.most_common())
        terminal.say(f"{_subject(answers[0])} has {pluralize(states.total(), 'pod')}: {counts}.")
    for first, *others in group_alike(answers):
        _say(first, [each.pod for each in others])


def _subject(answer: "Answer") -> str:
    return answer.owner.replace("/", f" {answer.namespace}/")


def _say(answer: "Answer", alike: Sequence[str]) -> None:
    from gpuslice.commands.diagnosis.words import join_names, pluralize

    reason = terminal.Styled(answer.reason, "green" if answer.ok else "yellow", bold=True)
    state = "" if answer.state == answer.reason.lower() else f"{answer.state}, "
    subject = f"pod {answer.namespace}/{answer.pod}" if answer.pod else _subject(answer)
    terminal.say(f"{subject} ({state}", reason, f"): {answer.summary}.")
    same = f"{pluralize(len(alike), 'more pod')}: {join_names(alike)}" if alike else ""
    for label, text in (*_lines(answer), ("Same for", same)):
        if text:
            terminal.say_beside(terminal.Styled(f"  {label}", bold=True), text, _INDENT + 2)


def _lines(answer: "Answer") -> Iterator[tuple[str, str]]:
    from gpuslice.commands.diagnosis.no_fit import describe_rejection
    from gpuslice.scheduling.outcomes import NoFitReason

    yield "Cause", answer.message
    counts = answer.turned_down
    yield (
        "Nodes",
        ", ".join(
            f"{c.nodes} {describe_rejection(c)}"
            for c in counts
            if c.nodes and c.reason != NoFitReason.DEVICES
        ),
    )
    requests = dict.fromkeys(each.request for each in counts if each.devices)
    for request in requests:
        text = ", ".join(
            f"{c.devices} {describe_rejection(c)}" for c in counts if c.devices and c.request == request
        )
        yield "Devices", f"for {request}: " * (len(requests) > 1) + text
    queue = _describe_queue(answer.queue) if answer.queue else ""
    place = answer.place_in_line and f"place {answer.place_in_line}, {_start(answer.expected_start)}"
    yield "Queue", "; ".join(filter(None, (place or "", queue)))
    yield from (("Holds", _describe_device(each)) for each in answer.devices)
    yield "Fix", answer.fix
    yield from (("Note", each) for each in answer.notes)


def _start(instant: str | None) -> str:
    from gpuslice.api.times import parse_instant
    from gpuslice.commands.diagnosis.words import format_age

    if instant is None:
        return "with no expected start"
    wait = parse_instant(instant) - time.time()
    return f"expected to start {f'in {format_age(wait)}, at {instant}' if wait > 0 else 'at any moment'}"


def _describe_queue(queue: "QueueFigures") -> str:
    figures = (
        f"{name} {getattr(queue, name):g}" for name in _QUEUE_FIGURES if getattr(queue, name) is not None
    )
    return f"{queue.name}, in GPUs: {', '.join(figures)}"


def _describe_device(device: "AllocatedDevice") -> str:
    from gpuslice.api.quantity import MIB, format_quantity

    text = device.device + f" ({device.product})" * bool(device.product)
    if device.memory:
        text += f": memory {format_quantity(device.memory)}, compute {device.compute}"
    text += f", limit {device.limit}" * bool(device.limit) + f", by claim {device.claim}"
    if device.suspension:
        return f"{text}; it is {device.suspension.phase}"
    used = [] if device.memory_used is None else [f"memory {device.memory_used // MIB}Mi"]
    used += [] if device.compute_used is None else [f"compute {device.compute_used:.0f}"]
    return text + f"; it uses {', '.join(used)}" * bool(used)
