"""Does the controller's part in suspension, for a `Machine`."""

import time
from contextlib import contextmanager

from msgspec.structs import replace

from gpuslice.api.grant import SUSPENSION_GRANTED
from gpuslice.api.meta import Condition
from gpuslice.api.suspension import Cause, Suspension
from gpuslice.kube.clock import timestamp
from gpuslice.plugin.claims import checkpoint

_WRITE = """
block = alloc(256 * MIB)
do("cuMemcpyHtoD_v2", block, b"kept", 4)
"""
READ = """
back = ctypes.create_string_buffer(4)
do("cuMemcpyDtoH_v2", back, block, 4)
back.raw.decode()
"""


def watched(machine, *results, idle=3600, **options):
    """A prepared claim, whose activity the node has begun to report."""
    claim = machine.claim(*results, **options)
    machine.prepare(claim)
    machine.write_grants(claim, lambda old: replace(old, grant=replace(old.grant, watch_idle=idle)))
    activity(machine, claim, lambda each: True)
    return claim


@contextmanager
def holding_data(machine, claim):
    """A program whose `READ` gives "kept", from its GPU's memory."""
    with machine.program(claim) as program:
        program(_WRITE)
        yield program


def activity(machine, claim, condition):
    def matching():
        found = machine.standing(claim).grant.activity
        return found if found and condition(found) else None

    return machine.wait_for(matching, "the claim's activity")


def ask(machine, claim, cause):
    """Grants a suspension or, with None, a resume."""

    def granted(old):
        suspension = cause and Suspension(cause=cause, since=int(time.time()))
        grant = replace(
            old.grant, generation=old.grant.generation + 1, figures=old.in_force, before=old.in_force
        )
        return replace(old, grant=replace(grant, suspension=suspension, suspension_before=old.suspended))

    machine.write_grants(claim, granted)


def suspend(machine, claim, cause=Cause.REQUESTED):
    """The reason of the node's answer."""
    ask(machine, claim, cause)
    return machine.answer(claim).reason


def resume(machine, claim):
    return suspend(machine, claim, None)


def delay_wake(machine, claim, reason):
    def delayed(old):
        said = {"reason": reason, "message": "", "observed_generation": old.grant.generation}
        return old.with_condition(
            Condition(type=SUSPENSION_GRANTED, status="False", last_transition_time=timestamp(), **said)
        )

    machine.write_grants(claim, delayed)


def recorded(machine, claim):
    stored = checkpoint.decode(machine.settings.checkpoint.read_bytes()).claims
    return next(each.phase for each in stored if each.uid == claim.metadata.uid)


def at_agent(machine, claim):
    (phase,) = {use.activity.phase for use in machine.uses(claim)}
    return phase
