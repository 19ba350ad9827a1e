"""Defines the fields of a Job that decide what an eviction or a long wait does to it."""

from gpuslice.api.core import Pod, PodSpec
from gpuslice.api.meta import Object, OwnerReference, Struct
from gpuslice.api.names import JOB_FINALIZER, RELEASED
from gpuslice.api.times import parse_instant

MOVE_THE_DEADLINE = "To limit only the run, set it in the pod template's spec instead"
_LONGEST_DEADLINE = 100 * 365 * 86_400  # A later one may have no date that can be written.


class FailureRule(Struct, frozen=True, kw_only=True):
    action: str = ""


class FailurePolicy(Struct, frozen=True, kw_only=True):
    rules: tuple[FailureRule, ...] = ()


class JobPodSpec(PodSpec, frozen=True, kw_only=True):
    restart_policy: str = ""


class PodTemplate(Struct, frozen=True, kw_only=True):
    spec: JobPodSpec = JobPodSpec()


class JobSpec(Struct, frozen=True, kw_only=True):
    parallelism: int = 1
    completions: int | None = None
    completion_mode: str = "NonIndexed"
    active_deadline_seconds: int | None = None
    pod_failure_policy: FailurePolicy = FailurePolicy()
    pod_replacement_policy: str = "TerminatingOrFailed"
    template: PodTemplate = PodTemplate()


class JobStatus(Struct, frozen=True, kw_only=True):
    start_time: str | None = None
    succeeded: int = 0


class Job(Object, frozen=True, kw_only=True):
    spec: JobSpec = JobSpec()
    status: JobStatus = JobStatus()

    @property
    def deadline(self) -> float | None:
        """Returns when activeDeadlineSeconds fails the Job, whether or not a pod has started by then."""
        seconds, start = self.spec.active_deadline_seconds, self.status.start_time
        if seconds is None or start is None:
            return None
        return parse_instant(start) + min(seconds, _LONGEST_DEADLINE)


def job_of(pod: Pod) -> OwnerReference | None:
    """Returns the pod's Job, if that tracks the pod or would but for a release. Volcano's Jobs do not."""
    meta = pod.metadata
    tracked = JOB_FINALIZER in meta.finalizers or RELEASED in meta.annotations
    return owner if tracked and (owner := meta.owner) and owner.kind == "Job" else None


def is_released(pod: Pod) -> bool:
    """Returns whether gpuslice has had the pod's Job stop counting it. A copied annotation does not count."""
    meta = pod.metadata
    return RELEASED in meta.annotations and JOB_FINALIZER not in meta.finalizers and job_of(pod) is not None
