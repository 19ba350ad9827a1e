"""Tells a gang's members why they wait."""

from gpuslice.api.names import GANG
from gpuslice.api.operators import operator_of
from gpuslice.api.owners import is_rolling_out
from gpuslice.api.pod_options import NO_GANG, GangApi
from gpuslice.controller.gangs.tracked import TrackedGang
from gpuslice.scheduling.gang.membership import GangStatus
from gpuslice.scheduling.reasons import Reason, Status

# Of the members beyond a gang's size. Each that starts or ends has all of these queued again.
MAX_EXTRAS_QUEUED = 32


def incomplete(gang: TrackedGang, count: GangStatus) -> Status | None:
    if not count.missing:
        return None
    absent = gang.absent(count)
    message = f"{gang.id} lacks {absent} of" if absent else f"{gang.id} has all"
    message += f" its {count.size} members."
    if (unready := count.missing - absent) > 0:
        message += f" Waiting for a claim, another scheduling gate or a fix (see their events): {unready}."
    if absent:
        advice = {operator_of(pod).advice.format(size=count.size) for pod in gang.members.values()} - {""}
        message += "".join(f" {each}" for each in sorted(advice))
    if absent and gang.id.dialect not in (GangApi.GPUSLICE, GangApi.KUBERNETES):
        message += f' If they need not start together, label them {GANG}="{NO_GANG}".'
    message += "" if gang.has_gpus else " It takes no GPU until all are ready."
    return Status(Reason.GANG_INCOMPLETE, message, exact=True)


def behind_earlier_group(gang: TrackedGang) -> Status:
    message = f"it leads a new group, and waits for the last group's workers to leave {gang.id}."
    return Status(Reason.BEHIND_OTHERS, message, exact=True)


def behind_other_members(gang: TrackedGang, count: GangStatus) -> Status:
    if not count.together:
        message = f"{gang.id} is running, and {MAX_EXTRAS_QUEUED} other members are queued before it."
        return Status(Reason.BEHIND_OTHERS, message)
    message = f"it is beyond the size of {gang.id}, and follows once {count.size} other members have started."
    if count.needed < count.lacking:
        message = f"it follows once {gang.id} has {count.min_size} members again."
    if is_rolling_out(gang.members.values()):
        message += " If they are of a revision that cannot start, set the Deployment's maxSurge to 100%."
    return Status(Reason.BEHIND_OTHERS, message, exact=True)
