"""Explains a pod that is stuck terminating for a known cause, and names such pods to those that wait."""

from collections.abc import Iterator

from gpuslice.api.times import parse_instant
from gpuslice.commands.diagnosis.waiting_status import waiting_status_of
from gpuslice.commands.diagnosis.words import format_age
from gpuslice.commands.why.answer import Answer, State
from gpuslice.commands.why.facts import PodFacts
from gpuslice.scheduling.reasons import Reason

_NAMED = 3
# The reasons to wait that the end of a stuck pod could change.
_HELD_UP = (
    Reason.NO_FIT,
    Reason.OVER_QUOTA,
    Reason.OVER_BUDGET,
    Reason.GANG_INCOMPLETE,
    Reason.OUT_OF_SERVICE,
)


def explain_stuck(facts: PodFacts) -> Answer | None:
    pod = facts.pod
    if not (stuck := next((each for each in facts.stuck_pods if each.pod.key == pod.key), None)):
        return None
    late = facts.now - parse_instant(pod.metadata.deletion_timestamp or "")
    return Answer(
        state=State.ENDING,
        reason="StuckTerminating",
        summary=f"it should have terminated {format_age(late)} ago" if late > 0 else "it cannot terminate",
        message=f"{stuck.cause[0].upper()}{stuck.cause[1:]}.",
        fix=stuck.fix,
    )


def notes_on_stuck_pods(facts: PodFacts) -> Iterator[str]:
    """Yields a waiting pod's notes, first on the pods that share its claims and then on its neighbours."""
    pod, status = facts.pod, waiting_status_of(facts.pod)
    if pod.metadata.deletion_timestamp or status is None or status.reason not in _HELD_UP:
        return
    found = sorted(
        facts.stuck_pods,
        key=lambda each: (
            each.pod.claim_keys.isdisjoint(pod.claim_keys),
            each.pod.metadata.namespace != pod.metadata.namespace,
        ),
    )
    yield from (f"{each.cause}. {each.fix}" for each in found[:_NAMED])
    if len(found) > _NAMED:
        yield "more pods are stuck terminating: `gpuslice doctor` lists them"
