"""Gives a plain summary and a fix for each reason to wait. The controller's message has the details."""

from gpuslice.api.names import PREEMPTIBLE
from gpuslice.commands.diagnosis.no_fit import NoFitCause
from gpuslice.commands.why.answer import Answer, State
from gpuslice.scheduling.outcomes import InvalidReason
from gpuslice.scheduling.reasons import Reason

TYPO = "Typo"
MISSING_ATTRIBUTE = "MissingAttribute"
RECREATE_CLAIM = (
    "A claim cannot be edited, so delete the pod and its template or claim, and create them again."
)

_ADMIN = "Ask an admin to run `gpuslice doctor`."
_SUMMARY_AND_FIX: dict[str, tuple[str, str]] = {
    NoFitCause.ROOM: ("the GPUs that match have no room for it", "Wait, or ask for a smaller slice."),
    NoFitCause.DOMAIN: (
        "the cluster has room for its gang, but not within the topology level that it requires",
        "Wait for room in one domain, or require a wider level, or only prefer this one.",
    ),
    InvalidReason.NO_DOMAIN: (
        "no domain of the topology level that its gang requires could ever hold it",
        "Edit the pods' topology annotation, or ask for less. It starts by itself if nodes are added or "
        "labelled so that a domain is large enough.",
    ),
    InvalidReason.BAD_TOPOLOGY: (
        "its topology annotations are invalid",
        "Edit them on the existing pods, and in their template.",
    ),
    NoFitCause.SERVICE: (
        "the GPUs that match are out of service",
        f"Wait for them to return, or allow other GPUs. {_ADMIN}",
    ),
    NoFitCause.COMBINATION: (
        "GPUs match, but no one node has all that it asks for",
        "Ask for fewer GPUs, loosen its constraints, or split the work into a gang of pods.",
    ),
    NoFitCause.SIZE: (
        "no GPU that matches is large enough, even when empty",
        f"Ask for less. {RECREATE_CLAIM}",
    ),
    NoFitCause.MATCH: (
        "no device matches its selectors",
        "Loosen the selectors or name another class, which `gpuslice check` lets you try. Or wait, if such "
        "a GPU is out of service or its node has not joined yet.",
    ),
    NoFitCause.NODE: (
        "no node with GPUs accepts the pod, whatever it claims",
        "Lower its CPU or memory requests, or correct its node selector, affinity, tolerations or volumes.",
    ),
    NoFitCause.GPUS: (
        "no node offers a GPU",
        f"Wait if the cluster adds GPU nodes on demand. If not: {_ADMIN}",
    ),
    Reason.NO_FIT: ("it fits on no node", "Wait, or ask for less."),
    Reason.OVER_QUOTA: (
        "its queue has no quota for it",
        "`gpuslice queues` shows what the queue has in use. An admin can raise its quota.",
    ),
    Reason.OVER_BUDGET: (
        "its queue has spent its budget of GPU hours",
        "Wait for the next period, or ask for no more than the guarantee has free. An admin can raise the "
        "budget, which `gpuslice queues` shows.",
    ),
    Reason.OVER_RESOURCE_QUOTA: (
        "a ResourceQuota on GPUs in its namespace has no room for it",
        "`kubectl describe resourcequota` shows what is in use. An admin can raise it.",
    ),
    Reason.BEHIND_OTHERS: (
        "there is room, but it is reserved for another workload",
        "Wait. A workload may start earlier if it will end in time: declare a Job's run time with "
        "gpuslice.dev/runtime, or give any pod activeDeadlineSeconds.",
    ),
    Reason.MAKING_ROOM: (
        "other pods are leaving, or will be evicted or suspended, to make room for it",
        "Wait for them to go.",
    ),
    Reason.ONLY_LENT_ROOM: (
        "the only free room is lent by suspended slices, and it could not give that back",
        f'Wait for other room, or remove {PREEMPTIBLE}: "false" from the pod. It may then be suspended or '
        "evicted when those slices wake.",
    ),
    Reason.OVERSUBSCRIBED: (
        "its queue's slices already have all that its oversubscription allows on their GPUs",
        "Wait for one to end, or ask for a smaller slice. An admin can raise idle.oversubscription.",
    ),
    Reason.WAITING_FOR_TURN: (
        "it takes turns with others of its queue, and all of them are busy",
        "Wait. It starts when one falls idle, or has run for the queue's idle.turn.",
    ),
    Reason.EVICTION_BLOCKED: (
        "the pods that must make room for it cannot be evicted yet",
        "Wait: a PodDisruptionBudget counts only until controller.reclaim.budgetDeadline. With no expected "
        "start, ask an admin to loosen what refuses the eviction.",
    ),
    Reason.EVICTED_IN_VAIN: (
        "others were evicted for it once, and it still did not start",
        "See its events for what kube-scheduler said. Once the cause is fixed, create the pod again.",
    ),
    Reason.MISSING_TEMPLATE: (
        "its claim template does not exist",
        "Create it. The pod need not be recreated.",
    ),
    Reason.TEMPLATE_NOT_MADE: (
        "the controller has not created its claim template",
        "If this lasts, check that no ResourceQuota blocks the template and, if the pod was converted, that "
        "its namespace is still labelled for conversion.",
    ),
    Reason.MISSING_CLAIM: ("its claim does not exist", "Create it. The pod need not be recreated."),
    Reason.MISSING_CLASS: (
        "its device class does not exist",
        f"Have an admin create the class, or name another. {RECREATE_CLAIM}",
    ),
    Reason.GANG_INCOMPLETE: (
        "its gang is incomplete",
        "Create the missing pods, or lower gpuslice.dev/gang-size.",
    ),
    Reason.MISSING_POD_GROUP: ("its gang has no size", "Create the PodGroup, or add gpuslice.dev/gang-size."),
    InvalidReason.BAD_GANG: ("its gang is invalid", "Edit the pods' labels or annotations."),
    Reason.INVALID_LABEL: ("one of its labels or annotations is invalid", "Edit it on the existing pod."),
    Reason.INVALID_QUEUE: (
        "it names a queue that it cannot use",
        "Edit gpuslice.dev/queue on the existing pod.",
    ),
    MISSING_ATTRIBUTE: (
        "a selector reads an attribute that a device lacks",
        f"Guard the selector with has(), or read the attribute with .? and orValue(). {RECREATE_CLAIM}",
    ),
    InvalidReason.BAD_SELECTOR: (
        "a selector fails",
        f"Correct it, and try it with `gpuslice check`. {RECREATE_CLAIM}",
    ),
    InvalidReason.TOO_COSTLY: ("its selectors cost too much to run", f"Simplify them. {RECREATE_CLAIM}"),
    InvalidReason.TOO_HARD: ("its constraints are too hard to solve", f"Use fewer. {RECREATE_CLAIM}"),
    InvalidReason.BAD_CLAIM: ("its claim is invalid", RECREATE_CLAIM),
    InvalidReason.BAD_CONFIG: ("its SliceConfig is invalid", RECREATE_CLAIM),
    InvalidReason.UNKNOWN_FIELD: (
        "its claim uses a field that gpuslice does not know",
        f"Leave it out. {RECREATE_CLAIM}",
    ),
    InvalidReason.UNKNOWN_POLICY: (
        "its class names no known placement policy",
        "Have an admin correct the class.",
    ),
    InvalidReason.UNUSABLE_POOL: ("a node's ResourceSlices are incomplete or invalid", _ADMIN),
    Reason.MIXED_DRIVERS: (
        "one claim mixes GPUs with another driver's devices",
        f"Split it. {RECREATE_CLAIM}",
    ),
    Reason.WRITE_REFUSED: (
        "the API server refused its allocation",
        "Ask an admin to look at the admission policy or the permission that the message names.",
    ),
    Reason.INTERNAL_ERROR: ("the controller failed on it", "Please report it, with the controller's log."),
}
_SUMMARY_AND_FIX[InvalidReason.UNKNOWN_CLASS] = _SUMMARY_AND_FIX[Reason.MISSING_CLASS]
_SUMMARY_AND_FIX[InvalidReason.OTHER_DRIVER] = _SUMMARY_AND_FIX[Reason.MIXED_DRIVERS]


def waiting_answer(reason: str, message: str) -> Answer:
    """Returns the answer for a pod that waits for this reason.

    A later controller may give a reason that is not known here, and then its message has the fix.
    """
    summary, fix = _SUMMARY_AND_FIX.get(reason, ("the controller cannot start it yet", ""))
    return Answer(state=State.WAITING, reason=str(reason), summary=summary, message=message, fix=fix)
