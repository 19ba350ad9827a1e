"""A story told to the checker, one event at a time."""

from e2e.chaos.api import CLAIMS, JOBS, PODS, SLICES
from e2e.chaos.checker.findings import Findings
from e2e.chaos.checker.nodes import Booking, NodeRecords, Use
from e2e.chaos.checker.pods import JOB_LABEL, NEVER_BOUND
from e2e.chaos.checker.shares import Amount, Gpu, Quota, number
from e2e.chaos.checker.watch import Event
from e2e.chaos.checker.whole import Checker

GIB = 1 << 30
GPU, OTHER_GPU = Gpu("node", "gpu-0"), Gpu("node", "gpu-1")
PATIENCE = 100
POLICIES = {"guests": {"idle": {"after": "20s", "action": "evict"}, "reclaim": {"evictAfter": "30s"}}}
RUNNING = {"running": {}}


class Scene:
    """Two GPUs of 80Gi. Each pod's claim is named `<pod>-gpu`, and has that for its UID too."""

    def __init__(self, reclaim_seconds=10 * PATIENCE):
        capacity = dict.fromkeys((GPU, OTHER_GPU), Amount(80 * GIB, 100))
        quotas = {
            "team": Quota(2, 2),
            "small": Quota(0.5, 0.5),
            "borrowers": Quota(0, 2),
            "guests": Quota(0, 2),
        }
        self.checker = Checker(Findings(), capacity, quotas, PATIENCE, reclaim_seconds, POLICIES, 0)
        self.now = 1
        self._pods = {}
        self.claims = {}

    def found(self):
        return {(each.kind, each.subject) for each in self.checker.findings.violations}

    def finish(self):
        self.checker.finish(self.now)
        return self.found()

    def create(
        self,
        name,
        namespace="team",
        gang=0,
        gated=True,
        claim=True,
        owner="",
        heavy=False,
        unbound=False,
        protected=False,
        **spec,
    ):
        """An `owner` is a kind, and its name is `job`."""
        labels = {"gpuslice.dev/gang": "gang", "gpuslice.dev/gang-size": str(gang)} if gang else {}
        labels |= {JOB_LABEL: "job"} if owner else {}
        labels |= {"gpuslice.dev/preemptible": "false"} if protected else {}
        owners = [{"kind": owner}] * bool(owner)
        self._pods[name] = {
            "metadata": {"name": name, "namespace": namespace, "labels": labels, "ownerReferences": owners},
            "spec": {
                "containers": [{"resources": {"requests": {"memory": "1Ti"} if heavy else {}}}],
                "volumes": [{"persistentVolumeClaim": {"claimName": NEVER_BOUND}}] * unbound,
                "schedulingGates": [{"name": "gpuslice.dev/allocation"}] * gated,
                "resourceClaims": [{"name": "gpu", "resourceClaimName": f"{name}-gpu"}] * claim,
                **spec,
            },
        }
        self._tell(PODS, self._pods[name])

    def allocate(self, name, memory=10, compute=10, gpu=GPU, resized=None, applied=None):
        """`resized` is the granted (memory, compute), and `applied` the node's answer."""
        device = {"driver": "gpuslice.dev", "pool": gpu.node, "device": gpu.device, "shareID": name}
        result = device | {"consumedCapacity": {"memory": f"{memory}Gi", "compute": str(compute)}}
        status = {"allocation": {"devices": {"results": [result]}}, "reservedFor": [{"name": name}]}
        if resized:
            grant = {
                "generation": 2,
                "before": {"memory": memory * GIB, "compute": compute},
                "figures": {"memory": resized[0] * GIB, "compute": resized[1]},
            }
            answer = {
                "type": "Applied",
                "status": applied or "True",
                "observedGeneration": 2 if applied else 1,
            }
            status["devices"] = [device | {"data": grant, "conditions": [answer]}]
        self.claims[name] = self._claim(name) | {"status": status}
        self._tell(CLAIMS, self.claims[name])

    def grant(self, name, cause="", before="", applied="True", generation=1, **activity):
        """Has the slice suspended for a `cause`, or resumed. `applied` is the node's answer, if any."""
        status = self.claims[name]["status"]
        (result,) = status["allocation"]["devices"]["results"]
        size = {key: number(value) for key, value in result["consumedCapacity"].items()}
        grant = {"generation": generation, "figures": size, "before": size, "activity": activity}
        grant |= {key: {"cause": e} for key, e in (("suspension", cause), ("suspensionBefore", before)) if e}
        answers = [{"type": "Applied", "status": applied, "observedGeneration": generation}] * bool(applied)
        entry = result | {"data": grant, "conditions": answers}
        self.claims[name] = self._claim(name) | {"status": status | {"devices": [entry]}}
        self._tell(CLAIMS, self.claims[name])

    def suspend(self, name, cause="Idle", waits=False):
        self.grant(name, cause, suspended=True, waitingSince=self.now if waits else None)

    def resume(self, name):
        self.grant(name, before="Idle", applied="", generation=2, suspended=True)

    def free(self, name, **asked):
        request = {"exactly": {"capacity": {"requests": asked}}}
        self._tell(CLAIMS, self._claim(name) | {"spec": {"devices": {"requests": [request]}}})

    def bind(self, name):
        self._pods[name]["spec"] |= {"schedulingGates": [], "nodeName": "node"}
        self._tell(PODS, self._pods[name])

    def report(self, name, state=RUNNING, phase="Running", restarts=0, last=None):
        container = {"state": state, "restartCount": restarts, "lastState": last or {}}
        self._pods[name]["status"] = {"phase": phase, "containerStatuses": [container]}
        self._tell(PODS, self._pods[name])

    def start(self, name, namespace="team", **allocation):
        self.create(name, namespace)
        self.allocate(name, **allocation)
        self.bind(name)
        self.report(name)

    def evict(self, name, reason="", for_workload=""):
        if reason:
            victim = f"{self._pods[name]['metadata']['namespace']}/{name}"
            kind = "gang" if for_workload == "gang" else "pod"
            sake = f"{kind} a/{for_workload}" if for_workload else "the suspension of slices in GPUQueue q"
            self.checker.evictions.read_log(f"INFO evicting pod {victim} ({reason}) for {sake}\n")
        self._pods[name]["metadata"]["deletionTimestamp"] = "now"
        self._tell(PODS, self._pods[name])

    def dismiss(self, name):
        self.checker.pods.dismiss([name], self.now)
        self.evict(name)

    def vanish(self, name):
        self._tell(PODS, self._pods[name], deleted=True)

    def delete(self, *names):
        for name in names:
            self.dismiss(name)
            self.vanish(name)
            self.free(name)

    def fail_job(self, namespace):
        condition = {"type": "FailureTarget", "status": "True", "reason": "BackoffLimitExceeded"}
        self._tell(
            JOBS, {"metadata": {"name": "job", "namespace": namespace}, "status": {"conditions": [condition]}}
        )

    def offer(self, *gpus):
        capacity = {"memory": {"value": "80Gi"}, "compute": {"value": "100"}}
        devices = [{"name": gpu.device, "capacity": capacity} for gpu in gpus]
        spec = {"driver": "gpuslice.dev", "pool": {"name": "node"}, "devices": devices}
        self._tell(SLICES, {"metadata": {"name": "node"}, "spec": spec})

    def wait(self, seconds):
        for _ in range(seconds):
            self._tell(PODS, {"metadata": {"namespace": "another"}})

    def update(self, name, **parts):
        for part, fields in parts.items():
            self._pods[name][part] = self._pods[name].get(part, {}) | fields
        self._tell(PODS, self._pods[name])

    def use(self, name, first, last, memory=1, gpu=GPU):
        self.checker.nodes.see_use(Use(name, gpu, first, last, memory * GIB))

    def _claim(self, name):
        namespace = self._pods[name]["metadata"]["namespace"]
        return {"metadata": {"name": f"{name}-gpu", "uid": f"{name}-gpu", "namespace": namespace}}

    def _tell(self, resource, changed, deleted=False):
        self.now += 1
        self.checker.see(Event(self.now, self.now, resource, deleted, changed))


def records(checkpoint=None, agent=None, files=(), suspended=()):
    """The first two map a pod's name to its (GiB, compute)."""

    def bookings(held):
        return frozenset(
            Booking(f"{pod}-gpu", GPU, Amount(m * GIB, c)) for pod, (m, c) in (held or {}).items()
        )

    return NodeRecords("node", bookings(checkpoint), bookings(agent), frozenset(files), frozenset(suspended))
