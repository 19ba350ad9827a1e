"""A real leader that runs its real cycle, with the API server, kube-scheduler and kubelet played in memory.

Kubernetes' own PodGroup can be tested only here, since the sandbox's version drops `spec.schedulingGroup`.
"""

import asyncio
import copy
from types import SimpleNamespace

import msgspec

from gpuslice.api.decode import convert
from gpuslice.api.names import GATE
from gpuslice.api.pod_options import GangApi
from gpuslice.api.times import format_instant
from gpuslice.controller.informers import SUCCEEDED_PODS, ObjectChanged
from gpuslice.controller.webhook.gate import GateInjector
from gpuslice.kube import kinds
from gpuslice.kube.errors import NotFound
from tests.controller.offline import Offline
from tests.operators.stand_ins import pods_of

_KINDS = {"pods": kinds.PODS, "resourceclaims": kinds.CLAIMS}


def merged(old, change):
    if not (isinstance(old, dict) and isinstance(change, dict)):
        return change
    both = old | {key: merged(old.get(key), value) for key, value in change.items()}
    return {key: value for key, value in both.items() if value is not None}


def _pinned_to(pod):
    required = pod["spec"].get("affinity", {}).get("nodeAffinity", {})
    terms = required.get("requiredDuringSchedulingIgnoredDuringExecution", {}).get("nodeSelectorTerms", ())
    return next((field["values"][0] for term in terms for field in term.get("matchFields", ())), "a")


class Played(Offline):
    """Has one node with four L4s for each letter of `nodes`."""

    def __init__(self, nodes="a", **config):
        self.stored, self.templates, self.groups = {plural: {} for plural in _KINDS}, {}, {}
        self.refuses_annotations = False
        super().__init__(nodes, **config)

    def _lead(self):
        super()._lead()
        self.leader.binder._writer._client = SimpleNamespace(patch=self._patch, get=self._get)
        self.leader.binder._nominator.flush = lambda: asyncio.sleep(0)
        self.leader.scheduler.evictor.preempt = self._preempt
        self.victims = []

    # What a test does.

    def create(self, *objects):
        for each in copy.deepcopy(objects):
            name = each["metadata"]["name"]
            if each["kind"] == "ResourceClaimTemplate":
                self.templates[name] = each["spec"]["spec"]
            elif each["kind"] == "PodGroup":
                self._create_group(each)
            else:
                for pod in pods_of(each):
                    self._create_pod(pod)
        self.sync()

    def edit(self, name, change):
        self._store("pods", merged(self.stored["pods"][name], change))
        self.sync()

    def remove(self, *names, succeeded=False):
        """Ends pods. Their own claims go with them, and the others lose their reservations."""
        for name in names:
            pod = self.stored["pods"].pop(name)
            self._remove("pods", name)
            if succeeded:
                self.leader.inbox.post(
                    ObjectChanged(SUCCEEDED_PODS, None, convert(pod, SUCCEEDED_PODS.struct))
                )
            for claim in self._claims_of(pod):
                status, own = claim["status"], claim["metadata"]["name"]
                left = [
                    each for each in status.get("reservedFor", ()) if each["uid"] != pod["metadata"]["uid"]
                ]
                if own.startswith(f"{name}."):
                    del self.stored["resourceclaims"][own]
                    self._remove("claims", own)
                else:
                    self._store(
                        "resourceclaims", claim | {"status": status | {"reservedFor": left} if left else {}}
                    )
        self.sync()

    def running(self):
        return sorted(name for name, pod in self.stored["pods"].items() if pod["spec"].get("nodeName"))

    def allocated(self):
        return sorted(
            name for name, each in self.stored["resourceclaims"].items() if "allocation" in each["status"]
        )

    def results(self, *names):
        claims = (claim for name in names for claim in self._claims_of(self.stored["pods"][name]))
        return [each for claim in claims for each in claim["status"]["allocation"]["devices"]["results"]]

    def shares(self):
        """Returns the compute of each running pod that has a GPU, in the order of their names."""
        return [int(each["consumedCapacity"]["compute"]) for each in self.results(*self.running())]

    def gangs(self):
        """Returns the names of the running pods that would be evicted together."""
        workloads = self.cache.workloads.by_key.values()
        return sorted(sorted(pod.metadata.name for pod in each.pods) for each in workloads if each.pods)

    def collect_garbage(self):
        self.sync(self.leader.scheduler.handlers.garbage.collect)

    def sync(self, first=lambda: None):
        async def settle():
            for turn in range(99):
                async with asyncio.TaskGroup() as self.leader.binder._tasks:
                    if not turn:
                        first()
                    await self.leader.scheduler.run_until_idle()
                self._bind()
                if not self.leader.inbox.events:
                    return
            raise AssertionError("the leader does not come to rest")

        asyncio.run(settle())

    # The API server.

    def _new(self, each):
        more = {"namespace": "team", "uid": f"uid-{next(self._serial)}"}
        return each | {"metadata": each["metadata"] | more | {"creationTimestamp": format_instant(self.now)}}

    def _store(self, plural, each):
        each["metadata"] = each["metadata"] | {"resourceVersion": str(next(self._serial) + 1)}
        self.stored[plural][each["metadata"]["name"]] = each
        self._put(plural.removeprefix("resource"), found := convert(each, _KINDS[plural].struct))
        return found

    async def _get(self, kind, name, namespace):
        if name not in self.stored[kind.plural]:
            raise NotFound(name)
        return convert(self.stored[kind.plural][name], kind.struct)

    async def _patch(self, kind, name, change, namespace, **options):
        old, change = self.stored[kind.plural][name], msgspec.json.decode(msgspec.json.encode(change))
        if "schedulingGates" in change.get("spec", {}):
            change["spec"]["schedulingGates"] = [
                g for g in old["spec"]["schedulingGates"] if g["name"] != GATE
            ]
        elif kind is kinds.PODS and self.refuses_annotations:
            raise NotFound(name)
        return self._store(kind.plural, merged(old, change))

    def _create_group(self, manifest):
        self.groups[manifest["metadata"]["name"]] = group = self._new(manifest)
        versions = [kind.api_version for kind in kinds.POD_GROUPS[GangApi.KUBERNETES]]
        informer = self.informers.pod_groups[GangApi.KUBERNETES][versions.index(group["apiVersion"])]
        informer.served, found = True, convert(group, informer._kind.struct)
        informer.objects[found.key] = found
        informer._on_change(None, found)

    # The webhook, the claim controller and kube-scheduler.

    def _create_pod(self, manifest):
        pod, made = self._new(manifest), []
        assert pod["metadata"]["name"] not in self.stored["pods"]
        spec, group = pod["spec"], self._group_of(pod)
        if GateInjector({}, {}, []).patch_for(convert(pod, kinds.PODS.struct), "team"):
            spec["schedulingGates"] = [*spec.get("schedulingGates", ()), {"name": GATE}]
        for entry in spec.get("resourceClaims", ()):
            holder = group if group and entry in group["spec"].get("resourceClaims", ()) else pod
            name = f"{holder['metadata']['name']}.{entry['name']}"
            if name not in self.stored["resourceclaims"]:
                claim = {
                    "metadata": {"name": name},
                    "spec": self.templates[entry["resourceClaimTemplateName"]],
                }
                self._store("resourceclaims", self._new(claim | {"status": {}}))
            made.append({"name": entry["name"], "resourceClaimName": name})
        self._store("pods", pod | {"status": {"phase": "Pending", "resourceClaimStatuses": made}})

    def _group_of(self, pod):
        return self.groups.get(pod["spec"].get("schedulingGroup", {}).get("podGroupName"))

    def _claims_of(self, pod):
        made = pod["status"]["resourceClaimStatuses"]
        return [self.stored["resourceclaims"][each["resourceClaimName"]] for each in made]

    def _bind(self):
        ungated = [pod for pod in self.stored["pods"].values() if not pod["spec"].get("schedulingGates")]
        for pod in (each for each in ungated if not each["spec"].get("nodeName")):
            group, claims = self._group_of(pod), self._claims_of(pod)
            least = group["spec"]["schedulingPolicy"].get("gang", {}).get("minCount", 1) if group else 1
            is_whole = sum(self._group_of(each) is group for each in ungated) >= least
            if is_whole and all("allocation" in claim["status"] for claim in claims):
                node = self.results(pod["metadata"]["name"])[0]["pool"] if claims else _pinned_to(pod)
                for claim in claims:
                    self._reserve(claim, pod, group)
                self._store("pods", merged(pod, {"spec": {"nodeName": node}, "status": {"phase": "Running"}}))

    def _reserve(self, claim, pod, group):
        """Leaves a PodGroup's claim reserved for the group alone, which is the hardest case."""
        if not claim["metadata"]["name"].startswith(f"{pod['metadata']['name']}."):
            consumer = {"apiGroup": "scheduling.k8s.io", "resource": "podgroups"}
            consumer |= {key: group["metadata"][key] for key in ("name", "uid")}
            self._store("resourceclaims", merged(claim, {"status": {"reservedFor": [consumer]}}))

    def _preempt(self, workload, decision):
        self.victims += sorted(pod.metadata.name for each in decision.victims for pod in each.pods)
