"""A `World` with elastic gangs, whose owners make each missing member again."""

import dataclasses
from dataclasses import dataclass, field

from msgspec.structs import replace

from gpuslice.api.pod_options import GangId
from gpuslice.api.times import format_instant
from gpuslice.scheduling.gang.elastic import minimum_of
from tests.admission.world import Job, World

INDEX = "batch.kubernetes.io/job-completion-index"


@dataclass
class Gang:
    """Its members are named after it and their index: those of `red-g` are `red-g0`, `red-g1` and so on."""

    name: str
    size: int
    replicas: int
    min_size: int | None
    options: dict
    special: dict = field(default_factory=dict)
    """By index, the `gpus` and further `labels` of a member that is unlike the others."""

    @property
    def id(self):
        return GangId(self.name.split("-")[0], self.name)

    @property
    def minimum(self):
        return self.min_size or self.size


class ElasticWorld(World):
    """A member that has started is a job of its own. Until then, the gang's first members are one."""

    def __init__(self, machines, *queues, **config):
        self.gangs, self.messages = {}, {}
        super().__init__(machines, *queues, **config)

    def gang(self, name, size, replicas, *, min_size=None, special=None, **options):
        self.gangs[name] = Gang(name, size, replicas, min_size, options, special or {})
        self.run()

    def end_gang(self, name):
        self.cache.workloads.set_minimum(self.gangs.pop(name).id, None)
        self.end(*(each for each in self.jobs if self.gang_name(each) == name))

    def gang_name(self, name):
        return self.jobs[name].options["labels"].get("gang")

    def members(self, name):
        """Returns the indices of those that run, and are not being evicted."""
        jobs = ((index, self.jobs.get(f"{name}{index}")) for index in range(self.gangs[name].replicas))
        return [index for index, job in jobs if job and job.placed and not self.is_leaving(job)]

    def is_leaving(self, job):
        return any(self.cache.workloads.is_evicting(pod) for pod, _, _ in job.placed)

    def elastic(self):
        """Returns the names of the members that the cache takes for elastic, the first to go first."""
        self._catch_up()
        gangs = self.cache.workloads.elastic_gangs.values()
        return [name for gang in gangs for each in gang.elastic for name in self.names_in(each)]

    def names_in(self, victim):
        uids = {pod.metadata.uid for pod in victim.pods}
        return [
            name for name, job in self.jobs.items() if any(p.metadata.uid in uids for p, *_ in job.placed)
        ]

    def victims_go(self, *, and_come_back=False):
        names = [name for name, job in self.jobs.items() if self.is_leaving(job)]
        again = {name: self.jobs[name].options for name in names if self.gang_name(name) not in self.gangs}
        self.end(*names, run=False)
        for name in again if and_come_back else ():
            self.submit(name, **again[name], run=False)
        self.run()
        return names

    def _catch_up(self):
        for gang in self.gangs.values():
            self.cache.workloads.set_minimum(gang.id, minimum_of(gang.size, gang.min_size))
        super()._catch_up()
        for gang in self.gangs.values():
            self._queue_members(gang)

    def _queue_members(self, gang):
        """Does what the controller's `GangTracker` does."""
        running, names = self.members(gang.name), [f"{gang.name}{index}" for index in range(gang.replicas)]
        if not running:
            if waiting := [each for each in names if each in self.jobs and not self.jobs[each].placed]:
                self.end(*waiting, run=False)
            if not any(each in self.jobs for each in (gang.name, *names)):
                self._make(gang, gang.name, range(gang.size), ())
            return
        scheduled = tuple(self.jobs[names[index]].placed[0][0] for index in running)
        for index, name in enumerate(names):
            if name not in self.jobs:
                self._make(gang, name, [index], scheduled)
            elif (old := self.queue.get(self.jobs[name].key)) and (
                old.scheduled != scheduled or old.elastic != self.cache.replacements.is_elastic(old)
            ):
                resumes = len(scheduled) < gang.size
                self.queue.add(self.cache.describe(old.key, old.members, scheduled, resumes=resumes))

    def _make(self, gang, name, indices, scheduled):
        members, options = [], dict(gang.options)
        labels = options.pop("labels", {}) | {"gang": gang.name, "gang-size": str(gang.size)}
        for index in indices:
            special = gang.special.get(index, {})
            own = options | {key: value for key, value in special.items() if key != "labels"}
            (member,) = self.members_for(name, labels=labels, **own)
            more = {INDEX: str(index)} | special.get("labels", {})
            metadata = replace(member.pod.metadata, labels=member.pod.metadata.labels | more)
            members.append(dataclasses.replace(member, pod=replace(member.pod, metadata=metadata)))
        options = {"gpus": 1, "cpu": 0, "priority": 0, **options, "labels": labels, "indices": indices}
        job = self.jobs[name] = Job(
            name, gang.id.namespace, members, options, f"{name} #{next(self._serial)}"
        )
        self._by_key[job.key] = job
        resumes = 0 < len(scheduled) < gang.size
        self.queue.add(self.cache.describe(job.key, members, scheduled, resumes=resumes))

    def bind(self, workload, placements):
        super().bind(workload, placements)
        job = self._by_key[workload.key]
        for number, (pod, host, claims) in enumerate(job.placed):
            status = replace(pod.status, start_time=format_instant(self.now))
            job.placed[number] = (
                replace(pod, spec=replace(pod.spec, node_name=host), status=status),
                host,
                claims,
            )
            self.cache.set_pod(job.placed[number][0])
        if job.name in self.gangs:
            del self.jobs[job.name]
            for index, member, placed in zip(job.options["indices"], job.members, job.placed, strict=True):
                name = f"{job.name}{index}"
                self.jobs[name] = Job(name, job.namespace, [member], job.options, "", [placed], self.now)

    def _carry_out(self, workload, decision):
        names = {each.key: self.names_in(each) for each in decision.victims}
        over_budget = self.cache.budgets.refusing(pod for each in decision.victims for pod in each.pods)
        guarded = [key for key, own in names.items() if over_budget or self.guarded.intersection(own)]
        if guarded and not decision.despite_budgets:
            causes = dict.fromkeys(guarded, "a budget")
            self.cache.eviction_failed(workload.key, decision.victims, causes, self.now)
            return
        for key, own in names.items():
            self.evicted += own
            self.told |= dict.fromkeys(own, decision.reasons[key].reason)
            self.messages |= dict.fromkeys(own, decision.reasons[key].message)
