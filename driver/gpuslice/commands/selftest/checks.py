"""Defines the selftest's checks, and what counts as passing each."""

import enum
import importlib.util
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from gpuslice.api.errors import BadInput
from gpuslice.api.quantity import GIB, MIB
from gpuslice.commands.selftest import round_trip
from gpuslice.commands.selftest.child import ProbeFailed
from gpuslice.commands.selftest.export_probe import SIZE as EXPORTED
from gpuslice.commands.selftest.probe import ALLOCATORS, CHUNK, Result
from gpuslice.commands.selftest.rig import Job, Rig
from gpuslice.gpu.discovery import Gpu
from gpuslice.gpu.usage import process_memory

SLICE = 2 * GIB
SUSPENSION = "suspension"  # The start of the names of its checks.
_STATE = 128 * MIB
POINTS = 5  # A real GPU's context switches and launch gaps cost a few.
TORCH_ALLOCATORS = {
    name: {"PYTORCH_CUDA_ALLOC_CONF": setting, "PYTORCH_ALLOC_CONF": setting}
    for name, setting in (
        ("caching allocator", ""),
        ("expandable segments", "expandable_segments:True"),
        ("stream-ordered allocator", "backend:cudaMallocAsync"),
    )
}


class Verdict(enum.StrEnum):
    PASS = "pass"
    FAIL = "fail"
    SKIP = "skip"
    INFO = "info"


class Check(Struct, frozen=True):
    name: str
    result: Verdict
    message: str


Measurement = Callable[[], tuple[bool, str]]


def choose(gpus: tuple[Gpu, ...], name: str | None) -> Gpu:
    """Returns the GPU that is named, or else the first that nothing is using."""
    whole = [gpu for gpu in gpus if gpu.mig_instances is None]
    if name is None and whole:
        return min(whole, key=lambda gpu: bool(process_memory(gpu.uuid)))
    for gpu in whole:
        if name in (str(gpu.index), gpu.uuid):
            return gpu
    if not whole:
        raise BadInput("there is no GPU to test: those in MIG mode are not sliced")
    known = ", ".join(str(gpu.index) for gpu in whole)
    raise BadInput(f"--gpu {name!s:.80} is not a GPU that can be sliced: give a UUID, or one of {known}")


def run(
    gpu: Gpu, environment: Mapping[str, str], seconds: float, on_mock: bool, managed: bool = True
) -> Iterator[Check]:
    """Yields the result of each check as soon as it is done."""
    bare = Rig(gpu, environment, seconds)
    if others := process_memory(gpu.uuid):
        pids = ", ".join(map(str, others))
        yield Check(
            "other processes", Verdict.INFO, f"pid {pids} is on this GPU, and may distort the measured shares"
        )
    yield (discovery := _check("discovery", partial(_discovery, bare)))
    if discovery.result is Verdict.FAIL:
        return
    without_torch = _why_no_torch(on_mock)
    with bare.with_agent("adaptive") as ours:
        yield from memory(ours, [name for name in ALLOCATORS if managed or name != "managed"])
        if not managed:
            yield Check("memory limit, managed", Verdict.SKIP, "--skip-managed was given")
        yield from imported_memory(bare)
        yield from shares(bare, ours)
        if without_torch:
            yield Check("PyTorch", Verdict.SKIP, without_torch)
        else:
            yield from _through_torch(bare, ours)
        yield _rates("bare", bare, not without_torch)
        yield _rates("gpuslice", ours, not without_torch)
    with bare.with_agent("kubeshare") as baseline:
        yield _rates("KubeShare's policy", baseline, not without_torch)
    yield from suspension(bare, without_torch)


def _check(name: str, measure: Measurement, attempts: int = 1) -> Check:
    """Runs one check. One that depends on timing gets more `attempts`, in case something took the CPU."""
    try:
        for _ in range(attempts):
            passed, message = measure()
            if passed:
                break
    except round_trip.Unavailable as error:
        return Check(name, Verdict.SKIP, str(error))
    except ProbeFailed as error:
        passed, message = False, str(error)
    return Check(name, Verdict.PASS if passed else Verdict.FAIL, message)


def _why_no_torch(on_mock: bool) -> str | None:
    if on_mock:
        return "it cannot run on the mock GPU"
    return None if importlib.util.find_spec("torch") else "it is not installed in this Python environment"


def _discovery(bare: Rig) -> tuple[bool, str]:
    """Checks that no more memory is offered than CUDA can give.

    The probe finds the GPU by its UUID, in CUDA and in NVML.
    """
    (sizes,), gpu = bare.run(Job("probe", ("sizes",))), bare.gpu
    identity = f"GPU {gpu.index} is {gpu.product_name}, driver {gpu.driver_version}"
    offered = f"{gpu.memory // MIB} MiB can be claimed, of CUDA's {sizes['cuda'] // MIB:.0f}"
    return gpu.memory <= sizes["cuda"] + CHUNK, f"{identity}; {offered}"


def memory(ours: Rig, allocators: Iterable[str]) -> Iterator[Check]:
    yield _check("memory reported", partial(_reported, ours))
    for allocator in allocators:
        job = Job("probe", ("memory", allocator, 2 * SLICE), memory=SLICE)
        yield _check(f"memory limit, {allocator}", partial(_filled, ours, job))


def _reported(ours: Rig) -> tuple[bool, str]:
    (sizes,) = ours.run(Job("probe", ("sizes",), memory=SLICE))
    seen = f"CUDA shows {sizes['cuda'] // MIB:.0f} and NVML {sizes['nvml'] // MIB:.0f}"
    return sizes["cuda"] == sizes["nvml"] == SLICE, f"in a slice of {SLICE // MIB} MiB, {seen}"


def _filled(ours: Rig, job: Job) -> tuple[bool, str]:
    """Checks that a job gets nearly all that was free and no more, and that NVML's count agrees."""
    (result,) = ours.run(job)
    granted, offered, held = result["granted"], result["offered"], result.get("held")
    passed = offered - 3 * CHUNK <= granted <= offered <= SLICE and (held or 0) <= SLICE + CHUNK
    outside = "NVML does not list the process" if held is None else f"NVML counts {held // MIB:.0f} in all"
    return passed, f"got {granted // MIB:.0f} MiB of {offered // MIB:.0f} free; {outside}"


def imported_memory(bare: Rig) -> Iterator[Check]:
    """Reports which process NVML charges for imported memory, since the audit relies on NVML's figures."""
    for kind, handle in (("virtual", "a shareable handle"), ("ipc", "an IPC handle")):
        name = f"memory imported through {handle}"
        try:
            (changes,) = bare.run(Job("export_probe", ("exporter", kind)))
        except ProbeFailed as error:
            yield Check(name, Verdict.SKIP, str(error))
        else:
            yield billing(name, changes)


def billing(name: str, changes: Result) -> Check:
    """Describes the `changes` in NVML's figures for both processes since before the import."""
    if "imported" not in changes:
        return Check(name, Verdict.SKIP, "NVML does not list the processes")
    added = changes["imported"]["importer"]
    bills = "bills" if added >= EXPORTED // 2 else "does not bill"
    message = f"NVML {bills} the importer: {added // MIB:+} MiB for {EXPORTED // MIB} MiB imported"
    if released := changes.get("released"):
        message += (
            f"; once the exporter has released it, {released['importer'] // MIB:+} MiB for the importer "
            f"and {released['exporter'] // MIB:+} for the exporter"
        )
    return Check(name, Verdict.INFO, message)


def shares(bare: Rig, ours: Rig) -> Iterator[Check]:
    def busy(kernel_ms: int, compute: int = 50, limit: int | None = None) -> Job:
        return Job("probe", ("steps", 40 // kernel_ms, kernel_ms, bare.seconds), compute, limit, SLICE)

    for name, jobs, expected in (
        ("idle time is lent to guarantee 20", [busy(2, 20)], [100]),
        ("limit 50, alone", [busy(2, 20, 50)], [50]),
        ("guarantees 25 and 75", [busy(10, 25), busy(1, 75)], [25, 75]),
    ):
        yield _check(name, partial(_shared, bare, ours, jobs, expected), attempts=3)


def _shared(bare: Rig, ours: Rig, jobs: list[Job], expected: list[int]) -> tuple[bool, str]:
    """Checks each job's share, which is its rate in its slice as a percent of its rate alone on the GPU."""
    alone = [bare.run(job)[0]["rate"] for job in jobs]
    got = [100 * result["rate"] / rate for result, rate in zip(ours.run(*jobs), alone, strict=True)]
    passed = all(abs(share - wanted) <= POINTS for share, wanted in zip(got, expected, strict=True))
    return passed, " and ".join(f"{share:.1f}%" for share in got) + " of the rate without gpuslice"


def _through_torch(bare: Rig, ours: Rig) -> Iterator[Check]:
    for name, environment in TORCH_ALLOCATORS.items():
        job = Job("torch_probe", ("memory", 2 * SLICE), memory=SLICE, environment=environment)
        yield _check(f"PyTorch, {name}", partial(_filled, ours, job))
    replay = partial(Job, "torch_probe", ("graph", bare.seconds))
    for name, jobs, expected in (
        ("limit 50, alone", [replay(limit=50)], [50]),
        ("guarantees 25 and 75", [replay(compute=25), replay(compute=75)], [25, 75]),
    ):
        yield _check(
            f"PyTorch, CUDA graphs, {name}", partial(_shared, bare, ours, jobs, expected), attempts=3
        )


def suspension(bare: Rig, without_torch: str | None) -> Iterator[Check]:
    """Checks the driver's round trip, and only if that passes, the round trips of slices."""
    if old := round_trip.old_driver(bare.gpu):
        yield Check(SUSPENSION, Verdict.SKIP, old)
        return
    job = round_trip.driver_state(_STATE, _STATE)
    yield (first := _check(f"{SUSPENSION}, the driver's calls alone", partial(_checkpointed, bare, job)))
    if first.result is not Verdict.PASS:
        return
    yield _check(f"{SUSPENSION}, an idle slice", partial(_woken, bare, job))
    if without_torch:
        yield Check(f"{SUSPENSION}, PyTorch", Verdict.SKIP, without_torch)
        return
    for name, environment in TORCH_ALLOCATORS.items():
        job = replace(round_trip.torch_state(_STATE), environment=environment)
        yield _check(f"{SUSPENSION}, PyTorch, {name}", partial(_woken, bare, job))


def _checkpointed(bare: Rig, job: Job) -> tuple[bool, str]:
    trip = round_trip.by_driver(bare, job)
    took = f"{trip.out:.2f} s out and {trip.back:.2f} s back, with an image of {trip.image // MIB} MiB"
    return _came_back(trip.freed, trip.intact, took)


def _woken(bare: Rig, job: Job) -> tuple[bool, str]:
    with bare.with_agent() as ours, round_trip.suspendable(ours, job) as probe:
        woken = round_trip.wake(ours, probe)
    if woken.stuck:
        return False, "its next call waited, and did not wake it"
    return _came_back(woken.freed, woken.intact, f"its next call took {woken.waited:.2f} s")


def _came_back(freed: int, intact: bool, took: str) -> tuple[bool, str]:
    data = "the data is the same" if intact else "the data has CHANGED"
    return intact and freed >= _STATE, f"NVML showed {freed // MIB} MiB freed; {took}; {data}"


def _rates(system: str, rig: Rig, with_torch: bool) -> Check:
    if with_torch:
        name = f"a small transformer, {system}"
        training = Job("torch_probe", ("training", rig.seconds), compute=70)
        inference = Job("torch_probe", ("inference", rig.seconds), compute=30)
    else:
        name = f"stand-in kernels, {system}"
        training = Job("probe", ("steps", 100, 0.3, rig.seconds), compute=70)
        inference = Job("probe", ("steps", 20, 0.1, rig.seconds), compute=30)
    try:
        (trains,), (infers,), together = rig.run(training), rig.run(inference), rig.run(training, inference)
    except ProbeFailed as error:
        return Check(name, Verdict.FAIL, str(error))
    return Check(
        name, Verdict.INFO, f"alone {_format_rates(trains, infers)}; together {_format_rates(*together)}"
    )


def _format_rates(training: Result, inference: Result) -> str:
    requests = f"{inference['rate']:.0f} requests/s (p99 {1000 * inference['p99']:.1f} ms)"
    return f"{training['rate']:.1f} steps/s, {requests}"
