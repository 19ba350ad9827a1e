"""Generates small clusters, each with one pod whose claims may or may not fit.

It keeps clear of where Kubernetes 1.34 is wrong, or is put right by 1.35:

- For a request's kth device, shared or not, its last check of capacity looks at the slice's kth device
  instead, and panics if there is none. So every slice begins with decoys, which have room for anything and
  which no class selects.
- Its distinctAttribute takes any two devices as distinct, and remembers one device for each request. So that
  constraint names only `uuid`, over requests for one device.
- It uses an incomplete pool for a request with a count. So only requests for all devices meet one.
- It counts capacity and counters against admin access. So admin access meets neither.
- It tries pools in any order. So a selector that fails on some devices meets one pool.
"""

import random
import uuid
from dataclasses import dataclass, field

from tests.agreement.oracle import manifest, node, pod

GPUS, NICS = "gpuslice.dev", "nic.example.com"
ROOT = "resource.kubernetes.io/pcieRoot"
_GPU = f'device.attributes["{GPUS}"]'
_SELECTORS = [
    f'{_GPU}.model == "a100"',
    f'{_GPU}.model != "t4"',
    f"{_GPU}.index > 0",
    f"{_GPU}.index % 2 == 0",
    f"{_GPU}.?numaNode.orValue(-1) == 1",
    f'{_GPU}.cudaVersion.isGreaterThan(semver("12.0.0"))',
    f'device.capacity["{GPUS}"].memory.compareTo(quantity("24Gi")) >= 0',
]
_FAILS_ON_SOME = f"{_GPU}.numaNode == 0"
_TOLERATIONS = [
    {"operator": "Exists"},
    {"key": "hot", "operator": "Exists"},
    {"key": "hot", "value": "very"},
    {"key": "hot", "operator": "Exists", "effect": "NoExecute"},
    {"key": "old", "value": "very", "effect": "NoSchedule"},
]


def _decoys(serial):
    room = {"memory": {"value": "1Pi"}, "compute": {"value": "1000000"}}
    return [
        {"name": f"decoy-{serial}-{at}", "allowMultipleAllocations": True, "capacity": room}
        for at in range(8)
    ]


def _config(mark, **fields):
    return {"opaque": {"driver": NICS, "parameters": {"mark": mark}}, **fields}


def classes(prefix):
    real = "has(device.attributes[device.driver].uuid)"  # Not a decoy.
    specs = {
        "gpu": ([real, f'device.driver == "{GPUS}"'], []),
        "big": ([real, f'device.driver == "{GPUS}" && {_GPU}.model != "t4"'], [_config("big")]),
        "nic": ([real, f'device.driver == "{NICS}"'], [_config("nic-1"), _config("nic-2")]),
        "any": ([real], []),
    }
    return [
        manifest(
            "DeviceClass",
            f"{prefix}-{name}",
            spec={"selectors": [{"cel": {"expression": each}} for each in expressions], "config": config},
        )
        for name, (expressions, config) in specs.items()
    ]


@dataclass
class Case:
    name: str
    world: list = field(default_factory=list)  # nodes, slices and allocated claims
    claims: list = field(default_factory=list)
    pod: dict = field(default_factory=dict)
    features: set = field(default_factory=set)


def generate(seed, number, namespace):
    """Objects are named after the namespace, and classes are those of `classes(namespace)`."""
    return _Maker(random.Random(f"{seed}/{number}"), f"{namespace}-{seed}-{number}", namespace).make()


class _Maker:
    def __init__(self, chance, name, namespace):
        self.chance, self.namespace, self.case = chance, namespace, Case(name)
        self.style = chance.choice(["exclusive", "exclusive", "shared", "shared", "counters"])
        self.case.features.add(self.style)
        self.failing = self.feature(0.12, "failing selector")
        self.incomplete = self.style == "exclusive" and self.feature(0.06, "incomplete pool")
        self.tainted = self.feature(0.3, "taints")

    def maybe(self, probability):
        return self.chance.random() < probability

    def feature(self, probability, name):
        if present := self.maybe(probability):
            self.case.features.add(name)
        return present

    def make(self):
        case = self.case
        for at in range(self.chance.choice([1, 1, 2])):
            name = f"{case.name}-{at}"
            case.world.append(node(name, labels={"case": case.name}))
            self.gpu_pool(name)
            if self.maybe(0.6):
                self.nic_pool(name, nodeName=name)
        if self.feature(0.15, "network-attached"):
            among = {"matchExpressions": [{"key": "case", "operator": "In", "values": [case.name]}]}
            self.nic_pool(case.name, nodeSelector={"nodeSelectorTerms": [among]})
        claims = 2 if self.feature(0.25, "two claims") else 1
        case.claims = [self.claim(f"{case.name}-{at}", 3 if claims == 1 else 2) for at in range(claims)]
        names = [each["metadata"]["name"] for each in case.claims]
        case.pod = pod(case.name, self.namespace, names, nodeSelector={"case": case.name})
        return case

    def slice(self, driver, pool, devices, *, generation=2, count=1, **spec):
        spec |= {"pool": {"name": pool, "generation": generation, "resourceSliceCount": count}}
        name = f"{self.case.name}-{len(self.case.world)}"
        devices = _decoys(len(self.case.world)) + devices
        self.case.world.append(
            manifest("ResourceSlice", name, spec=spec | {"driver": driver, "devices": devices})
        )

    def gpu_pool(self, name):
        gpus = [
            self.gpu(name, at) for at in range(self.chance.randint(2, 4 if self.style == "shared" else 5))
        ]
        if self.style == "counters":
            sets = [{"name": f"card-{at}", "counters": {"slices": {"value": "7"}}} for at in range(2)]
            self.slice(GPUS, name, gpus, nodeName=name, sharedCounters=sets)
        elif not self.failing and not self.incomplete and self.feature(0.2, "two slices"):
            for part in (gpus[:1], gpus[1:]):
                self.slice(GPUS, name, part, count=2, nodeName=name)
        else:
            self.slice(GPUS, name, gpus, count=2 if self.incomplete else 1, nodeName=name)
        if self.feature(0.15, "old generation"):
            self.slice(GPUS, name, [self.gpu(name, 9, counted=False)], generation=1, nodeName=name)
        self.hold(GPUS, name, [each for each in gpus if self.maybe(0.35 if self.style == "shared" else 0.2)])

    def nic_pool(self, name, **place):
        nics = [
            {"name": f"nic-{at}", "attributes": self.common(name, f"nic-{at}")}
            for at in range(self.chance.randint(1, 2))
        ]
        self.slice(NICS, name, nics, **place)
        self.hold(NICS, name, [each for each in nics if self.maybe(0.1)])

    def common(self, pool, name):
        attributes = {"uuid": {"string": f"{pool[-12:]}-{name}"}}
        return attributes | ({ROOT: {"string": f"pci-{self.chance.randrange(2)}"}} if self.maybe(0.9) else {})

    def gpu(self, pool, index, *, counted=True):
        choice = self.chance.choice
        model, memory = choice([("t4", "16Gi"), ("l4", "24Gi"), ("a100", "40Gi"), ("a100", "40Gi")])
        attributes = self.common(pool, f"gpu-{index}") | {
            "model": {"string": model},
            "index": {"int": index},
            "cudaVersion": {"version": choice(["11.8.0", "12.4.0", "12.4.0"])},
            "mixed": choice([{"int": 1}, {"string": "1"}, {"bool": True}]),
        }
        if self.maybe(0.75):
            attributes["numaNode"] = {"int": self.chance.randrange(2)}
        device = {"name": f"gpu-{index}", "attributes": attributes}
        device["capacity"] = {"memory": {"value": memory}, "compute": {"value": "100"}}
        if self.style == "shared" and self.maybe(0.9):
            device["allowMultipleAllocations"] = True
            self.give_policies(device["capacity"], memory)
        if self.style == "counters" and counted:
            counters = {"slices": {"value": choice(["1", "2", "3", "4", "7"])}}
            device["consumesCounters"] = [
                {"counterSet": f"card-{self.chance.randrange(2)}", "counters": counters}
            ]
        if self.tainted and self.maybe(0.5):
            effect = choice(["NoSchedule", "NoExecute"])
            device["taints"] = [
                {"key": choice(["hot", "old"]), "value": choice(["very", "a-bit"]), "effect": effect}
            ]
        return device

    def give_policies(self, capacity, memory):
        policies = {
            "memory": [
                {"default": memory, "validRange": {"min": "1Mi", "step": "1Mi"}},
                {"default": "4Gi", "validRange": {"min": "4Gi", "step": "4Gi", "max": "12Gi"}},
                {"default": "4Gi", "validValues": ["4Gi", "8Gi", "16Gi"]},
                {"default": "2Gi", "validRange": {"min": "2Gi"}},
                None,
            ],
            "compute": [
                {"default": "1", "validRange": {"min": "1", "step": "1"}},
                {"default": "10", "validRange": {"min": "10", "step": "30"}},
            ],
        }
        for name, choices in policies.items():
            if policy := self.chance.choice(choices):
                capacity[name]["requestPolicy"] = policy

    def hold(self, driver, pool, devices):
        """Adds a claim that holds these devices, or shares of them."""
        results = []
        for device in devices:
            results.append({"request": "held", "driver": driver, "pool": pool, "device": device["name"]})
            if device.get("allowMultipleAllocations"):
                amounts = {
                    "memory": f"{self.chance.choice([4, 8, 16])}Gi",
                    "compute": self.chance.choice(["10", "70"]),
                }
                share = str(uuid.UUID(int=self.chance.getrandbits(128), version=4))
                results[-1] |= {"shareID": share, "consumedCapacity": amounts}
            elif self.feature(0.15, "held for admin access"):
                results[-1]["adminAccess"] = True
        if results:
            self.case.features.add("held")
            request = {"name": "held", "exactly": {"deviceClassName": "none", "count": len(results)}}
            self.case.world.append(
                manifest(
                    "ResourceClaim",
                    f"{self.case.name}-held-{len(self.case.world)}",
                    self.namespace,
                    spec={"devices": {"requests": [request]}},
                    status={"allocation": {"devices": {"results": results}}},
                )
            )

    def claim(self, name, most_requests):
        distinct = not self.incomplete and self.feature(0.15, "distinctAttribute")
        requests = [self.request(f"r{at}", distinct) for at in range(self.chance.randint(1, most_requests))]
        names = [each["name"] for each in requests]
        names += [
            f"{each['name']}/{sub['name']}" for each in requests for sub in each.get("firstAvailable", ())
        ]

        def scope():
            return self.chance.sample(names, min(len(names), 2)) if self.maybe(0.4) else []

        constraints = [{"distinctAttribute": f"{GPUS}/uuid", "requests": scope()}] if distinct else []
        if self.feature(0.35, "matchAttribute"):
            own = self.chance.choice(["numaNode", "model", "cudaVersion", "mixed"])
            constraints.append(
                {"matchAttribute": ROOT if self.maybe(0.6) else f"{GPUS}/{own}", "requests": scope()}
            )
        config = [_config(f"claim-{at}", requests=scope()) for at in range(2) if self.feature(0.2, "config")]
        devices = {"requests": requests, "constraints": constraints, "config": config}
        return manifest("ResourceClaim", name, self.namespace, spec={"devices": devices})

    def request(self, name, single):
        if self.feature(0.25, "firstAvailable"):
            options = [{"name": f"s{at}"} | self.option(single) for at in range(self.chance.randint(2, 3))]
            return {"name": name, "firstAvailable": options}
        admin = self.style == "exclusive" and self.feature(0.12, "adminAccess")
        return {"name": name, "exactly": self.option(single) | ({"adminAccess": True} if admin else {})}

    def option(self, single):
        choice = self.chance.choice
        kind = (
            "missing" if self.feature(0.01, "missing class") else choice(["gpu"] * 5 + ["big", "nic", "any"])
        )
        option = {"deviceClassName": f"{self.namespace}-{kind}"}
        if self.incomplete or (not single and self.style != "shared" and self.feature(0.12, "All")):
            option["allocationMode"] = "All"
        elif not single and self.feature(0.3, "count"):
            option["count"] = choice([2, 2, 3])
        if kind in ("gpu", "big"):
            expressions = [choice(_SELECTORS)] if self.maybe(0.35) else []
            expressions += [_FAILS_ON_SOME] if self.failing and self.maybe(0.6) else []
            option["selectors"] = [{"cel": {"expression": each}} for each in expressions]
            if self.feature(0.8 if self.style == "shared" else 0.15, "capacity"):
                amounts = (
                    {"memory": choice(["1", "3Gi", "5G", "8Gi", "13Gi", "20Gi"])} if self.maybe(0.8) else {}
                )
                amounts |= {"compute": choice(["0", "20", "45", "90"])} if self.maybe(0.5) else {}
                option["capacity"] = {"requests": amounts | ({"power": "1"} if self.maybe(0.03) else {})}
        if self.tainted and self.maybe(0.6):
            option["tolerations"] = self.chance.sample(_TOLERATIONS, self.chance.randint(1, 2))
        return option
