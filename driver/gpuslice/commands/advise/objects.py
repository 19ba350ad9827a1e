"""Adds the fields that tell which program a pod runs, and what a CronJob's next pod will ask for."""

from gpuslice.api.meta import Object, Struct
from gpuslice.commands.diagnosis import objects
from gpuslice.kube.kinds import Kind


class Variable(Struct, frozen=True, kw_only=True):
    name: str = ""
    value: str = ""


class Container(objects.Container, frozen=True, kw_only=True):
    env: tuple[Variable, ...] = ()


class PodSpec(objects.PodSpec, frozen=True, kw_only=True):
    containers: tuple[Container, ...] = ()


class Pod(objects.Pod, frozen=True, kw_only=True):
    spec: PodSpec = PodSpec()


class JobSpec(Struct, frozen=True, kw_only=True):
    template: Pod = Pod()


class JobTemplate(Struct, frozen=True, kw_only=True):
    spec: JobSpec = JobSpec()


class CronJobSpec(Struct, frozen=True, kw_only=True):
    job_template: JobTemplate = JobTemplate()


class CronJob(Object, frozen=True, kw_only=True):
    spec: CronJobSpec = CronJobSpec()


PODS = Kind("v1", "Pod", "pods", Pod)
CRON_JOBS = Kind("batch/v1", "CronJob", "cronjobs", CronJob)
