"""How soon a suspended slice answers, and what suspension assumes of the driver."""

import subprocess
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial

from msgspec.structs import asdict

from benchmarks.hardware.cases import Case, Machine, Part, Row, Verdict, judged
from gpuslice.agent.control import Phase
from gpuslice.api.quantity import GIB, MIB
from gpuslice.commands.selftest import round_trip
from gpuslice.commands.selftest.checkpoint_probe import UNHOOKED
from gpuslice.commands.selftest.child import Child
from gpuslice.commands.selftest.probe import RUNTIME_CALLS
from gpuslice.commands.selftest.rig import Job, Rig, started
from gpuslice.commands.selftest.round_trip import BareTrip, Unavailable
from gpuslice.gpu import nvml

STATE, WAKE_SECONDS = 16 * GIB, 4
_SMALL, _LARGE, _FILL = 64 * MIB, 4 * GIB, 32 * MIB
_SLACK = 256 * MIB  # The driver's own buffers, and NVML's rounding.
_NOT_READY, _RUNNING = 600, 0
_LOCK_TIMEOUT_MS, _LONG_KERNEL = 100, 1.0
_EXIT_SECONDS = 20


def part(machine: Machine) -> Part:
    old, device = round_trip.old_driver(machine.gpu), machine.device or ""
    no_torch = old or machine.lacks("torch")
    size = _SMALL if device == "cpu" else min(STATE, machine.gpu.memory * 2 // 3 // GIB * GIB)
    least_image = _LARGE * 9 // 10 if device == "cuda" else _FILL  # The mock cuts its images short.
    through_driver = round_trip.driver_state(_SMALL, _FILL), tuple(UNHOOKED)
    through_torch = round_trip.torch_state(_SMALL, device), tuple(RUNTIME_CALLS)
    cases: list[tuple[str, Callable[[str, Rig], Iterator[Row]], float, str | None]] = [
        ("The driver's round trip", partial(copies, least_image), 60, old),
        (f"Wake {size // MIB} MiB of PyTorch state", partial(wake, size, device), 150, no_torch),
        ("The driver API", partial(first_calls, *through_driver), 70, old),
        ("PyTorch", partial(first_calls, *through_torch), 130, no_torch),
        (f"Lock with a timeout of {_LOCK_TIMEOUT_MS} ms", lock_timeout, 30, old),
    ]
    return Part(
        "suspension",
        130,
        [Case(name, partial(_unless_unavailable, run, name), *rest) for name, run, *rest in cases],
    )


def _unless_unavailable(run: Callable[[str, Rig], Iterable[Row]], name: str, bare: Rig) -> Iterator[Row]:
    try:
        with nvml.opened():  # So that a reading of the card's memory does not wait for NVML to start.
            yield from run(name, bare)
    except Unavailable as error:
        yield Row(name, str(error), verdict=Verdict.SKIPPED)


def copies(least_image: int, name: str, bare: Rig) -> Iterator[Row]:
    small, large = (
        round_trip.by_driver(bare, round_trip.driver_state(size, _FILL)) for size in (_SMALL, _LARGE)
    )
    yield from assumed(name, large, least_image)
    for step, times in (("checkpoint", (small.out, large.out)), ("restore", (small.back, large.back))):
        per_byte = max(times[1] - times[0], 1e-9) / (_LARGE - _SMALL)
        figure = f"{1e-9 / per_byte:.2f} GB/s, and {times[0]:.2f} s for a context with {_SMALL // MIB} MiB"
        values = {"rate": 1 / per_byte, "latency": times[0] - small.freed * per_byte}
        yield Row(f"Speed of a {step}", figure, values=values)


def assumed(name: str, trip: BareTrip, least_image: int) -> Iterator[Row]:
    """Judges a round trip of `_LARGE` bytes by what the agent counts on."""
    figure = f"{_outputs(trip.intact)}; a call {'waited for it' if trip.blocked else 'did not wait'}"
    target = "the same, and the call waits"
    yield Row(name, figure, "", target, judged(trip.intact and trip.blocked), asdict(trip))
    yield Row(
        "NVML's memory after a checkpoint",
        f"{trip.freed // MIB} MiB freed, and {trip.retaken // MIB} taken by the restore",
        f"{_LARGE // MIB} MiB were allocated",
        "all is freed at once, and no more is taken",
        judged(trip.freed >= _LARGE and trip.retaken <= trip.freed + _SLACK),
    )
    yield Row(
        "The image, in the target's resident memory",
        f"{trip.image // MIB} MiB, {trip.image_peak // MIB} at most, and {trip.image_left // MIB} afterwards",
        f"it held {trip.freed // MIB} MiB of the GPU",
        "it is there, no larger, and is given back",
        judged(
            least_image <= trip.image and trip.image_peak <= trip.freed + _SLACK and trip.image_left < _SLACK
        ),
    )


def wake(size: int, device: str, name: str, bare: Rig) -> Iterator[Row]:
    """The agent goes first, since it checks that the host has room for the image."""
    job = round_trip.torch_state(size, device)
    with bare.with_agent() as ours, round_trip.suspendable(ours, job) as probe:
        wakes = [round_trip.wake(ours, probe) for _ in range(2)]
    slowest, intact = max(each.waited for each in wakes), all(each.intact for each in wakes)
    figure = f"{' and '.join(f'{each.waited:.2f}' for each in wakes)} s, with {_outputs(intact)}"
    verdict = judged(intact and slowest <= WAKE_SECONDS) if size == STATE or not intact else Verdict.REPORTED
    target = f"{WAKE_SECONDS} s for {STATE // MIB} MiB, with the same outputs"
    yield Row(name, figure, "", target, verdict, {"wakes": [asdict(each) for each in wakes]})

    trip = round_trip.by_driver(bare, job)
    figure = f"{trip.back:.2f} s, after {trip.out:.2f} s to checkpoint, with {_outputs(trip.intact)}"
    beyond = f"the slower wake took {slowest - trip.back:+.2f} s more"
    verdict = Verdict.REPORTED if trip.intact else Verdict.MISSED
    yield Row("The same by the driver's calls alone", figure, beyond, "", verdict, asdict(trip))


def first_calls(job: Job, calls: tuple[str, ...], name: str, bare: Rig) -> Iterator[Row]:
    """A call that needs nothing of the GPU may return without a wake, which is as good."""
    with bare.with_agent() as ours, round_trip.suspendable(ours, job) as probe:
        for call in calls:
            woken = round_trip.wake(ours, probe, call)
            figure = f"it returned after {woken.waited:.2f} s, with {_outputs(woken.intact)}"
            figure += ", but only once the slice was resumed by hand" if woken.stuck else ""
            verdict = judged(woken.intact and not woken.stuck)
            yield Row(
                f"{name}, {call} in a suspended slice", figure, "", "it returns", verdict, asdict(woken)
            )
        yield from _left_alone(name, ours, probe)


def _left_alone(name: str, ours: Rig, probe: Child) -> Iterator[Row]:
    seconds = 2 * ours.seconds
    round_trip.await_suspension(ours, probe)
    time.sleep(seconds)
    activity = round_trip.slice_of(ours, probe).activity
    stayed = activity.phase is Phase.SUSPENDED and activity.in_phase_for >= seconds
    figure = f"after {seconds:g} s it had been {activity.phase} for {activity.in_phase_for:.1f} s"
    yield Row(f"{name}, no call in a suspended slice", figure, "", "it stays suspended", judged(stayed))

    round_trip.await_suspension(ours, probe)
    assert probe.process.stdin
    began = time.monotonic()
    probe.process.stdin.close()
    try:
        status = probe.process.wait(_EXIT_SECONDS)
    except subprocess.TimeoutExpired:
        status = None
    figure = f"{'it hung' if status is None else f'status {status}'} after {time.monotonic() - began:.1f} s"
    log = probe.log() if status != 0 else ""
    yield Row(f"{name}, an exit in a suspended slice", figure, "", "status 0", judged(status == 0), log=log)


def lock_timeout(name: str, bare: Rig) -> Iterator[Row]:
    """The agent locks only processes whose work has ended, so a Lock that does not wait is no miss."""
    job = Job("checkpoint_probe", ("long_kernel", _LONG_KERNEL))
    with started((bare, round_trip.CALLER), (bare, job)) as (caller, target):
        for waits, doing in (("waits", "a call waits for a kernel"), ("", "a kernel is queued")):
            target.go(waits)
            target.expect("launched")
            time.sleep(_LONG_KERNEL / 10)
            result = round_trip.call(caller, "Lock", target, _LOCK_TIMEOUT_MS)
            if not result["code"]:
                round_trip.call(caller, "Unlock", target)
            target.expect("result")
            figure = f"code {result['code']} after {result['seconds']:.2f} s, leaving state {result['state']}"
            expected = f"code {_NOT_READY} and state {_RUNNING}"
            met = (result["code"], result["state"]) == (_NOT_READY, _RUNNING)
            verdict = judged(met) if result["code"] else Verdict.REPORTED
            yield Row(f"{name}, while {doing}", figure, "", expected, verdict, result)


def _outputs(intact: bool) -> str:
    return "the same outputs" if intact else "OTHER OUTPUTS"
