"""Holds what the commands that change running claims share: how claims are named, and the results."""

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from gpuslice.api.errors import BadInput
from gpuslice.cli import progress_report, terminal

if TYPE_CHECKING:
    from gpuslice.commands.resize.progress import Progress
    from gpuslice.commands.resize.requests import Request
    from gpuslice.commands.targets.arguments import Target

Selector = Annotated[
    str,
    typer.Option(
        "--selector",
        "-l",
        metavar="LABELS",
        help="Choose the pods by their labels, such as app=web, in place of names.",
        show_default=False,
    ),
]


def targets_of(names: Sequence[str] | None, selector: str) -> list["Target"]:
    from gpuslice.commands.targets.arguments import read_targets

    if bool(names) == bool(selector.strip()):
        raise BadInput("give either a pod, a claim or KIND/NAME, or else -l and the pods' labels")
    return read_targets(names) if names else []


def wait_reporter() -> Callable[["Request"], None]:
    report_wait = progress_report.wait_reporter()
    return lambda each: report_wait(subject_of([each]), each.progress)


def finish(
    requests: Sequence["Request"],
    notes: Iterable[str],
    lines: Callable[[str, "Progress", bool], Iterable[str]],
    *,
    as_json: bool,
    as_list: bool,
) -> None:
    """Prints each outcome once, and exits with 1 if any request has failed.

    `lines` tells of a success. It takes the subject, its progress, and whether that is a single claim.
    """
    if as_json:
        results = [progress_report.as_json(_about(each), each.progress) for each in requests]
        terminal.say_json(results if as_list else results[0])
    else:
        for alike in grouped(requests, _outcome).values():
            subject, progress = subject_of(alike), alike[0].progress
            progress_report.say_result(subject, progress, lines(subject, progress, len(alike) == 1))
    for note in notes:
        terminal.note(note)
    if any(progress_report.has_failed(each.progress) for each in requests):
        raise typer.Exit(1)


def grouped(requests: Sequence["Request"], key: Callable[["Request"], str]) -> dict[str, list["Request"]]:
    groups: dict[str, list[Request]] = {}
    for each in requests:
        groups.setdefault(key(each), []).append(each)
    return groups


def subject_of(alike: Sequence["Request"]) -> str:
    first = f"claim {alike[0].claim.key}"
    return first if len(alike) == 1 else f"each of {len(alike)} claims ({alike[0].claim.key} and others)"


def _outcome(request: "Request") -> str:
    progress = request.progress
    sizes = [(each["memory"], each["compute"], each["limit"]) for each in progress.details.get("slices", ())]
    return f"{progress.state} {progress.reason} {sizes}"


def _about(request: "Request") -> dict[str, str]:
    meta = request.claim.metadata
    return {"namespace": meta.namespace, "claim": meta.name, "asked": request.asked}
