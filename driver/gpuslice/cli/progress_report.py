"""Prints the progress and the result of a request of `resize`, `rebalance`, `suspend` or `resume`."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from gpuslice.cli.terminal import note, say

if TYPE_CHECKING:
    from gpuslice.commands.resize.progress import Progress

TIMEOUT = "2m"
_USUAL_STEPS = ("Unanswered", "WaitingForNode", "Granted")


def wait_reporter() -> Callable[[str, "Progress"], None]:
    """Returns a function that prints each reason for waiting once, except those that every request passes
    through.
    """
    said = set[str]()

    def report_wait(subject: str, progress: "Progress") -> None:
        if progress.reason not in _USUAL_STEPS and progress.message not in said:
            said.add(progress.message)
            note(f"{subject} waits ({progress.reason}): {progress.message}")

    return report_wait


def has_failed(progress: "Progress") -> bool:
    """Returns whether the request was refused, or timed out."""
    return progress.state in ("waiting", "refused")


def as_json(about: dict[str, str], progress: "Progress") -> dict[str, object]:
    result = "timeout" if progress.state == "waiting" else progress.state
    return {
        **about,
        "result": result,
        "reason": progress.reason,
        "message": progress.message,
        **progress.details,
    }


def say_result(subject: str, progress: "Progress", lines: Iterable[str]) -> None:
    """Prints `lines` on success, and otherwise what went wrong."""
    if progress.state == "waiting":
        note(f"timed out waiting for {subject}, whose request remains in place: {progress.message}")
    elif progress.state == "refused":
        reason = progress.reason and f" ({progress.reason})"
        note(f"{subject}: refused{reason}: {progress.message.replace(reason, '', 1)}")
    else:
        for line in lines:
            say(line)
