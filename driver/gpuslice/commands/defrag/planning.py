"""Works out the plan, with the controller's own planner."""

from collections import Counter
from collections.abc import Iterator, Sequence

from gpuslice.api.core import Pod
from gpuslice.api.errors import BadInput
from gpuslice.api.validation import is_dns_subdomain
from gpuslice.commands.defrag.outcome import Move, Outcome, Result
from gpuslice.commands.defrag.snapshot import live_pods, read_cache, read_workload
from gpuslice.commands.diagnosis.in_the_way import pods_in_the_way
from gpuslice.commands.diagnosis.reader import ClusterReader
from gpuslice.scheduling.actions.defrag import may_move_now, plan_idle_gpus
from gpuslice.scheduling.actions.fit import WorkloadFit
from gpuslice.scheduling.actions.move_plan import MoveSearch, terminating
from gpuslice.scheduling.cache.cache import Cache
from gpuslice.scheduling.cache.movable import Movable, obstacle
from gpuslice.scheduling.cache.moves import gpus_of, plan_of
from gpuslice.scheduling.decision import Reservation
from gpuslice.scheduling.reasons import Code, Status

_NOTES = 5


async def plan_for_idle_gpus(reader: ClusterReader, namespace: str, now: float) -> Outcome:
    """Plans moves that leave whole GPUs idle. With a `namespace`, only its pods are moved."""
    cache = await read_cache(reader, now)
    candidates = [each for each in may_move_now(cache) if namespace in ("", each.admitted.namespace)]
    emptied, moved, places = plan_idle_gpus(cache, candidates, now)
    if not moved:
        message = "no GPU can be emptied by moving pods to GPUs that are in use"
        return Outcome(result="nothing-to-do", message=message, notes=tuple(_staying(cache, namespace)))
    freed = tuple(f"{gpu.node_scope.node_name}/{gpu.id[2]}" for gpu in emptied)
    return Outcome(result="planned", moves=_moves(moved, places), freed=freed)


async def plan_for_pod(reader: ClusterReader, namespace: str, target: str, now: float) -> Outcome:
    """Plans the fewest moves that make room for a pending pod. Raises `BadInput` if there is no such pod."""
    pod = await _find(reader, namespace, target)
    if pod.spec.node_name:
        return Outcome(result="nothing-to-do", for_pod=pod.key, message=f"pod {pod.key} has its node already")
    cache = await read_cache(reader, now)
    see_why = f"see `gpuslice why -n {namespace} {pod.metadata.name}`"

    def without_moves(message: str, *, fits: bool = False, notes: Sequence[str] = ()) -> Outcome:
        result: Result = "nothing-to-do" if fits else "impossible"
        return Outcome(result=result, for_pod=pod.key, message=f"pod {pod.key} {message}", notes=tuple(notes))

    if (workload := await read_workload(reader, cache, pod)) is None:
        return without_moves(f"is not waiting for a GPU: {see_why}")
    fit = WorkloadFit(cache, workload, ())
    if not isinstance(status := fit.place(), Status):
        return without_moves(f"fits as things are. If it still waits, {see_why}", fits=True)
    if status.code is not Code.NO_ROOM:
        return without_moves(f"waits for something that no move changes: {status.message}")
    plan = MoveSearch(fit, (), (), now).plan(may_move_now(cache), terminating(cache, now))
    if plan is None:
        notes = await pods_in_the_way(reader, pod, lambda each: _held_back(cache, each))
        return without_moves("would not fit, whichever of the movable pods moved", notes=notes)
    if not plan.moved:
        return without_moves("fits once the pods that are terminating have gone", fits=True)
    placements = plan_of(plan.room).placements
    freed = sorted({f"{placed.node}/{gpu}" for placed in placements for gpu in gpus_of(placed)})
    return Outcome(
        result="planned", for_pod=pod.key, moves=_moves(plan.moved, plan.places), freed=tuple(freed)
    )


async def _find(reader: ClusterReader, namespace: str, target: str) -> Pod:
    kind, _, name = target.rpartition("/")
    if kind not in ("", "po", "pod", "pods") or not is_dns_subdomain(name):
        raise BadInput(
            f"--for: {target[:80]!r} cannot be the name of a pod: write NAME or pod/NAME, and use -n"
        )
    if (pod := (await live_pods(reader)).get(f"{namespace}/{name}")) is None:
        raise BadInput(f"no pod {name} waits in namespace {namespace}: `gpuslice why -A` lists those that do")
    return pod


def _moves(moved: Sequence[Movable], places: Sequence[Reservation]) -> tuple[Move, ...]:
    found = []
    for each, place in zip(moved, places, strict=True):
        meta, placed = each.pod.metadata, plan_of(place).placements[0]
        allocations = filter(None, (claim.status.allocation for claim in each.admitted.running.claims))
        found.append(
            Move(
                namespace=meta.namespace,
                pod=meta.name,
                from_node=each.node,
                from_gpus=tuple(sorted({r.device for own in allocations for r in own.devices.results})),
                to_node=placed.node,
                to_gpus=tuple(sorted(gpus_of(placed))),
            )
        )
    return tuple(found)


def _held_back(cache: Cache, pod: Pod) -> str:
    """Returns why a pod that is movable in itself is not in the plan."""
    admitted = cache.workloads.of_pod(pod)
    if admitted and admitted.charged.suspended:
        return "it is suspended, and a move would lose its state"
    if (movable := cache.movable.by_key.get(admitted.key if admitted else "")) is None:
        return "it is terminating, or shares its claim"
    if pod.status.phase != "Running":
        return "it has yet to start"
    return cache.movable.refusal([movable]) or "it could not be given a place along with the others"


def _staying(cache: Cache, namespace: str) -> Iterator[str]:
    """Yields the commonest reasons for which pods with slices stay where they are."""
    counts, examples = Counter[str](), dict[str, str]()
    for admitted in cache.workloads.by_key.values():
        if admitted.running.gpus % 1 and admitted.gone_by is None and namespace in ("", admitted.namespace):
            movable, pod = cache.movable.by_key.get(admitted.key), admitted.pods[0]
            if cause := obstacle(pod, admitted.running.claims, cache.config) or (
                movable and cache.movable.refusal([movable])
            ):
                counts[cause] += 1
                examples.setdefault(cause, pod.key)
    for cause, count in counts.most_common(_NOTES):
        yield f"pod {examples[cause]}{f', like {count - 1} more,' * (count > 1)} stays because {cause}"
