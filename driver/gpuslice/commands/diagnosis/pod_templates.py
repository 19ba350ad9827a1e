"""Adds the fields that tell which program a pod runs and how it is set up, for pods and their templates."""

from gpuslice.api import core
from gpuslice.api.meta import Object, Struct
from gpuslice.commands.diagnosis import objects
from gpuslice.kube.kinds import Kind


class Variable(Struct, frozen=True, kw_only=True):
    name: str = ""
    value: str = ""


class Container(objects.Container, frozen=True, kw_only=True):
    env: tuple[Variable, ...] = ()


class Volume(core.Volume, frozen=True, kw_only=True):
    config_map: objects.Named | None = None


class PodSpec(objects.PodSpec, frozen=True, kw_only=True):
    containers: tuple[Container, ...] = ()
    volumes: tuple[Volume, ...] = ()


class Pod(objects.Pod, frozen=True, kw_only=True):
    spec: PodSpec = PodSpec()


class TemplatedSpec(Struct, frozen=True, kw_only=True):
    template: Pod = Pod()


class Templated(Object, frozen=True, kw_only=True):
    """A Deployment, a Job or any other object that makes pods from `spec.template`."""

    spec: TemplatedSpec = TemplatedSpec()


class CronJobSpec(Struct, frozen=True, kw_only=True):
    job_template: Templated = Templated()


class CronJob(Object, frozen=True, kw_only=True):
    spec: CronJobSpec = CronJobSpec()


PODS = Kind("v1", "Pod", "pods", Pod)
DEPLOYMENTS = Kind("apps/v1", "Deployment", "deployments", Templated)
CRON_JOBS = Kind("batch/v1", "CronJob", "cronjobs", CronJob)
