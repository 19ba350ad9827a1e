"""What claims mean: one table, in which each case's name is the rule it holds."""

from dataclasses import dataclass, field

import pytest

from gpuslice.scheduling.outcomes import Fault, Shortage
from gpuslice.scheduling.place import Invalid, NoFit, Placed, place
from tests.scheduling.builders import (
    NICS,
    OURS,
    ask,
    claim,
    cluster_of,
    device,
    device_class,
    given,
    gpu,
    gpus,
    mig,
    node,
    pod,
    resource_slice,
    slice_config,
    start,
    where,
)


@dataclass
class Case:
    """`expected` is the devices given, a reason that NoFit must name, or Invalid's reason."""

    objects: list
    claims: list
    expected: str | Shortage | Fault
    held: list = field(default_factory=list)
    drivers: tuple | None = None


def one(*devices, **options):
    return [resource_slice(list(devices), **options)]


def nics(*devices, **options):
    return one(*devices, driver=NICS, **options)


def link(policy=None, value="100"):
    capacity = {"value": value} | ({"requestPolicy": policy} if policy else {})
    return nics(device("nic", {"allowMultipleAllocations": True, "capacity": {"speed": capacity}}))


def speed(amount, **fields):
    return ask(of="nic", capacity={"speed": amount}, **fields)


def match(attribute, *requests):
    return {"matchAttribute": attribute if "/" in attribute else f"{OURS}/{attribute}", "requests": requests}


def distinct(attribute, *requests):
    return {"distinctAttribute": f"{OURS}/{attribute}", "requests": requests}


def tainted(index, effect="NoSchedule"):
    return gpu(index, fields={"taints": [{"key": "broken", "value": "xid", "effect": effect}]})


def partition(name, slices, fields=None):
    counters = [{"counterSet": "card", "counters": {"slices": {"value": str(slices)}}}]
    return device(name, {"consumesCounters": counters, **(fields or {})}, size=slices)


def in_rack(rack):
    return {
        "nodeSelectorTerms": [{"matchExpressions": [{"key": "rack", "operator": "In", "values": [rack]}]}]
    }


CARD = [{"name": "card", "counters": {"slices": {"value": "4"}}}]
PARTITIONS = one(partition("all", 4), partition("left", 2), partition("right", 2), sharedCounters=CARD)
TWO = one(*gpus(2))
MIXED = one(gpu(0), gpu(1, "24Gi", productName="L4"))
PCIE = "resource.kubernetes.io/pcieRoot"
ALL = {"allocationMode": "All"}
L4, H100 = where('productName == "L4"'), where('productName == "H100"')
FIRST, SECOND = where("index == 0"), where("index == 1")
HALF = ask(memory="40Gi", compute=50)
RANGE = {"default": "10", "validRange": {"min": "10", "max": "60", "step": "20"}}
VALUES = {"default": "10", "validValues": ["10", "40", "60"]}
RACKS = [node("a", labels={"rack": "1"}), node("b", labels={"rack": "2"})]

CASES = {
    # Requests and counts.
    "a claim with no requests fits": Case(TWO, [claim()], ""),
    "a claim that names nothing gets a whole GPU": Case(TWO, [claim(ask())], "r0=gpu-1", [claim(ask())]),
    "a whole GPU has no room for even a small slice": Case(
        one(gpu(0)), [claim(ask(memory="1Mi"))], Shortage.NO_ROOM, [claim(ask())]
    ),
    "count gives that many": Case(TWO, [claim(ask(count=2))], "r0=gpu-0 r0=gpu-1"),
    "a count of 0 means 1": Case(TWO, [claim(ask(count=0))], "r0=gpu-0"),
    "a count is not split over nodes": Case(
        [*one(gpu(0)), *one(gpu(0), node="b")], [claim(ask(count=2))], Shortage.DEVICES
    ),
    "a pod's claims fit together or not at all": Case(
        one(gpu(0)), [claim(ask()), claim(ask())], Shortage.DEVICES
    ),
    "a pod's claims may share a GPU": Case(one(gpu(0)), [claim(HALF), claim(HALF)], "r0=gpu-0 r0=gpu-0"),
    "an early request gives way to a choosier one": Case(
        TWO, [claim(ask(), ask(FIRST))], "r0=gpu-1 r1=gpu-0"
    ),
    "an early claim gives way to a choosier one": Case(
        TWO, [claim(ask()), claim(ask(FIRST))], "r0=gpu-1 r0=gpu-0"
    ),
    "slices are rearranged until they fit": Case(
        one(*gpus(2, "10Gi")),
        [claim(ask(memory=f"{size}Gi")) for size in (5, 4, 4, 3, 2, 2)],
        "r0=gpu-0 r0=gpu-1 r0=gpu-1 r0=gpu-0 r0=gpu-0 r0=gpu-1",
    ),
    "over 32 devices is an error": Case(TWO, [claim(ask(count=20), ask(count=13))], Fault.BAD_CLAIM),
    "an alternative that makes over 32 devices is passed over": Case(
        nics(*(device(f"n{n}") for n in range(40))),
        [claim([ask(of="nic", count=33), ask(of="nic")])],
        "r0/s1=n0",
    ),
    "an unknown mode is an error": Case(TWO, [claim(ask(allocationMode="Some"))], Fault.BAD_CLAIM),
    "a negative count is an error": Case(TWO, [claim(ask(count=-1))], Fault.BAD_CLAIM),
    "a missing class is an error": Case(TWO, [claim(ask(of="tpu"))], Fault.UNKNOWN_CLASS),
    "a missing class in an unused alternative is an error": Case(
        TWO, [claim([ask(), ask(of="tpu")])], Fault.UNKNOWN_CLASS
    ),
    "an unknown field of a claim is an error": Case(TWO, [claim(ask(colour="red"))], Fault.UNKNOWN_FIELD),
    "an unknown field of a class is an error": Case(
        [*TWO, device_class("new", colour="red")], [claim(ask(of="new"))], Fault.UNKNOWN_FIELD
    ),
    "an unknown policy is an error": Case(
        [*TWO, device_class("odd", policy="random")], [claim(ask(of="odd"))], Fault.UNKNOWN_POLICY
    ),
    # Selectors.
    "a request's selector picks the model": Case(MIXED, [claim(ask(L4))], "r0=gpu-1"),
    "class and request selectors must both hold": Case(
        [*MIXED, device_class("l4", L4)], [claim(ask(FIRST, of="l4"))], Shortage.SELECTOR
    ),
    "a selector that does not compile is an error even with no devices": Case(
        [], [claim(ask("device."))], Fault.BAD_SELECTOR
    ),
    "a selector that fails is an error, not a non-match": Case(
        TWO, [claim(ask(where("colour == 1")))], Fault.BAD_SELECTOR
    ),
    "a selector is not put to devices that the class rejects": Case(
        [*nics(device("nic"), pool="0"), *MIXED], [claim(ask(L4))], "r0=gpu-1"
    ),
    "a failure before the first match is an error": Case(
        one(gpu(0), gpu(1, colour=1)), [claim(ask(where("colour == 1")))], Fault.BAD_SELECTOR
    ),
    "a failure after the first match is never reached": Case(
        one(gpu(0, colour=1), gpu(1)), [claim(ask(where("colour == 1")))], "r0=gpu-0"
    ),
    "a failure on any node is an error": Case(
        [*one(gpu(0, colour=1)), *one(gpu(0), node="b")],
        [claim(ask(where("colour == 1")))],
        Fault.BAD_SELECTOR,
    ),
    "a selector is not put to a device that is taken": Case(
        one(device("x"), device("y", colour=1)), [claim(ask(where("colour == 1")))], "r0=y", [claim(ask())]
    ),
    "a failure in an alternative that is not needed is never reached": Case(
        TWO, [claim([ask(), ask(where("colour == 1"))])], "r0/s0=gpu-0"
    ),
    # Capacity.
    "memory fills a GPU": Case(one(gpu(0)), [claim(ask(memory="41Gi"))], Shortage.NO_ROOM, [claim(HALF)]),
    "compute fills a GPU": Case(
        one(gpu(0)), [claim(ask(memory="1Gi", compute=51))], Shortage.NO_ROOM, [claim(HALF)]
    ),
    "compute without memory takes all the memory": Case(
        one(gpu(0)), [claim(ask(compute=10))], Shortage.NO_ROOM, [claim(HALF)]
    ),
    "the last byte can be sold": Case(one(gpu(0)), [claim(HALF)], "r0=gpu-0", [claim(HALF)]),
    "a slice too large for one model goes to another": Case(
        one(gpu(0, "24Gi"), gpu(1)), [claim(HALF)], "r0=gpu-1"
    ),
    "an unknown capacity rules a device out": Case(
        TWO, [claim(ask(capacity={"cores": "1"}))], Shortage.CAPACITY_NOT_OFFERED
    ),
    "capacity names are compared literally": Case(
        TWO, [claim(ask(capacity={f"{OURS}/memory": "1Gi"}))], Shortage.CAPACITY_NOT_OFFERED
    ),
    "with no policy the default is everything": Case(
        link(), [claim(speed("1"))], Shortage.NO_ROOM, [claim(ask(of="nic"))]
    ),
    "with no policy fractions add up exactly": Case(
        link(value="0.3"), [claim(speed("0.1", count=3))], "r0=nic r0=nic r0=nic"
    ),
    "one billionth too much does not fit": Case(
        link(value="80Gi"), [claim(speed("40Gi"), speed("42949672960000000001n"))], Shortage.DEVICES
    ),
    "a request is rounded up to a step from the minimum": Case(
        link(RANGE), [claim(speed("11", count=4))], Shortage.DEVICES
    ),
    "a request that rounds to above the maximum is ruled out": Case(
        link(RANGE), [claim(speed("51"))], Shortage.CAPACITY_NOT_OFFERED
    ),
    "a request is rounded up to a valid value": Case(
        link(VALUES), [claim(speed("41", count=2))], Shortage.DEVICES
    ),
    "a request above every valid value is ruled out": Case(
        link(VALUES), [claim(speed("61"))], Shortage.CAPACITY_NOT_OFFERED
    ),
    "a shared device without capacities never fills": Case(
        nics(device("nic", {"allowMultipleAllocations": True})),
        [claim(ask(of="nic", count=2))],
        "r0=nic r0=nic",
    ),
    "on an unshared device capacity only filters": Case(
        one(mig("small", "10Gi"), mig("large", "40Gi")), [claim(ask(memory="11Gi"))], "r0=large"
    ),
    "a MIG instance is held whole": Case(
        one(mig("large", "40Gi")), [claim(ask(memory="1Gi"))], Shortage.IN_USE, [claim(ask(memory="1Gi"))]
    ),
    "a malformed quantity is an error": Case(TWO, [claim(ask(memory="10GB"))], Fault.BAD_CLAIM),
    "a negative quantity is an error": Case(TWO, [claim(ask(memory="-1Gi"))], Fault.BAD_CLAIM),
    # All.
    "All takes every match on one node": Case(TWO, [claim(ask(**ALL))], "r0=gpu-0 r0=gpu-1"),
    "All needs at least one": Case(TWO, [claim(ask(H100, **ALL))], Shortage.SELECTOR),
    "All fails if a match is taken": Case(
        one(device("x"), device("y")), [claim(ask(**ALL))], Shortage.IN_USE, [claim(ask())]
    ),
    "All fails if a match is tainted": Case(one(gpu(0), tainted(1)), [claim(ask(**ALL))], Shortage.TAINTED),
    "All leaves out a shared device that has no room": Case(
        TWO, [claim(ask(**ALL))], "r0=gpu-1", [claim(HALF)]
    ),
    "All makes other requests give way": Case(TWO, [claim(ask(), ask(FIRST, **ALL))], "r0=gpu-1 r1=gpu-0"),
    "All of an incomplete pool is an error": Case(
        one(gpu(0), slices=2), [claim(ask(**ALL))], Fault.UNUSABLE_POOL
    ),
    "All that breaks a constraint is an error": Case(
        MIXED, [claim(ask(**ALL), constraints=[match("productName")])], Fault.BAD_CLAIM
    ),
    "All of over 32 is an error": Case(one(*gpus(33)), [claim(ask(**ALL))], Fault.BAD_CLAIM),
    "All puts its selector to every device": Case(
        one(gpu(0, colour=1), gpu(1)), [claim(ask(where("colour == 1"), **ALL))], Fault.BAD_SELECTOR
    ),
    # firstAvailable.
    "the first alternative that fits wins": Case(MIXED, [claim([ask(H100), ask(L4), ask()])], "r0/s1=gpu-1"),
    "an alternative gives way to a later request": Case(
        MIXED, [claim([ask(L4), ask()], ask(L4))], "r0/s1=gpu-0 r1=gpu-1"
    ),
    "a plain request gives way to a first alternative": Case(
        TWO, [claim(ask(), [ask(FIRST), ask()])], "r0=gpu-1 r1/s0=gpu-0"
    ),
    "a node with the first alternative wins over one without": Case(
        [*one(gpu(0)), *one(gpu(3, productName="L4"), node="b")], [claim([ask(L4), ask()])], "r0/s0=gpu-3"
    ),
    "with no alternative left nothing fits": Case(TWO, [claim([ask(H100), ask(count=3)])], Shortage.SELECTOR),
    # Constraints.
    "matchAttribute backtracks to the group that is large enough": Case(
        one(gpu(0, row=0), gpu(1, row=1), gpu(2, row=1)),
        [claim(ask(count=2), constraints=[match("row")])],
        "r0=gpu-1 r0=gpu-2",
    ),
    "matchAttribute rejects a device that lacks it": Case(
        TWO, [claim(ask(), constraints=[match("row")])], Shortage.DEVICES
    ),
    "matchAttribute compares types": Case(
        one(gpu(0, row=1), gpu(1, row=True), gpu(2, row="1")),
        [claim(ask(count=2), constraints=[match("row")])],
        Shortage.DEVICES,
    ),
    "versions are compared as strings": Case(
        one(gpu(0, v={"version": "1.0.0+a"}), gpu(1, v={"version": "1.0.0+b"})),
        [claim(ask(count=2), constraints=[match("v")])],
        Shortage.DEVICES,
    ),
    "a constraint binds only the requests it names": Case(
        MIXED, [claim(ask(), ask(), constraints=[match("productName", "r1")])], "r0=gpu-0 r1=gpu-1"
    ),
    "a constraint binds only its own claim": Case(
        MIXED, [claim(ask(), constraints=[match("productName")]) for _ in range(2)], "r0=gpu-0 r0=gpu-1"
    ),
    "a constraint on a request covers its alternatives": Case(
        MIXED, [claim(ask(), [ask()], constraints=[match("productName", "r0", "r1")])], Shortage.DEVICES
    ),
    "a constraint on one alternative leaves the others free": Case(
        MIXED,
        [claim(ask(), [ask(), ask()], constraints=[match("productName", "r0", "r1/s0")])],
        "r0=gpu-0 r1/s1=gpu-1",
    ),
    "matchAttribute can hold slices on one GPU": Case(
        TWO, [claim(HALF, HALF, constraints=[match("uuid")])], "r0=gpu-0 r1=gpu-0"
    ),
    "distinctAttribute keeps slices off one GPU": Case(
        one(gpu(0)), [claim(HALF | {"count": 2}, constraints=[distinct("uuid")])], Shortage.DEVICES
    ),
    "distinctAttribute compares values, not devices": Case(
        one(gpu(0), gpu(1), gpu(2, productName="L4")),
        [claim(ask(count=2), constraints=[distinct("productName")])],
        "r0=gpu-0 r0=gpu-2",
    ),
    "distinctAttribute remembers every value": Case(
        one(gpu(0, row=0), gpu(1, row=1), gpu(2, row=0)),
        [claim(ask(count=3), constraints=[distinct("row")])],
        Shortage.DEVICES,
    ),
    "a constraint must name a request that exists": Case(
        TWO, [claim(ask(), constraints=[match("index", "r9")])], Fault.BAD_CLAIM
    ),
    "a constraint needs the attribute's domain": Case(
        TWO, [claim(ask(), constraints=[{"matchAttribute": "index"}])], Fault.BAD_CLAIM
    ),
    "an empty constraint is an error": Case(TWO, [claim(ask(), constraints=[{}])], Fault.BAD_CLAIM),
    # Taints.
    "a tainted device is passed over": Case(one(tainted(0), gpu(1)), [claim(ask())], "r0=gpu-1"),
    "NoExecute keeps new claims off too": Case(
        one(tainted(0, "NoExecute")), [claim(ask())], Shortage.TAINTED
    ),
    "a taint with effect None only informs": Case(one(tainted(0, "None")), [claim(ask())], "r0=gpu-0"),
    "a toleration lets a request on": Case(
        one(tainted(0)), [claim(ask(tolerations=[{"key": "broken", "operator": "Exists"}]))], "r0=gpu-0"
    ),
    "a toleration of another value does not": Case(
        one(tainted(0)), [claim(ask(tolerations=[{"key": "broken", "value": "fan"}]))], Shortage.TAINTED
    ),
    # Admin access.
    "admin access reaches devices in use": Case(
        one(gpu(0), device("x")),
        [claim(ask(adminAccess=True, **ALL))],
        "r0=gpu-0 r0=x",
        [claim(ask(count=2))],
    ),
    "admin access holds nothing": Case(
        one(gpu(0), device("x")),
        [claim(ask(count=2))],
        "r0=gpu-0 r0=x",
        [claim(ask(adminAccess=True, **ALL))],
    ),
    "admin access does not get an unshared device twice": Case(
        one(device("x")), [claim(ask(adminAccess=True), ask(adminAccess=True))], Shortage.DEVICES
    ),
    "admin access may watch what an earlier claim of the pod gets": Case(
        one(device("x")), [claim(ask()), claim(ask(adminAccess=True))], "r0=x r0=x"
    ),
    "admin access must still tolerate taints": Case(
        one(tainted(0)), [claim(ask(adminAccess=True))], Shortage.TAINTED
    ),
    # Config.
    "a bad SliceConfig is an error": Case(TWO, [claim(ask(), config=[slice_config("60")])], Fault.BAD_CONFIG),
    "a class's bad SliceConfig is an error": Case(
        [*TWO, device_class("odd", config=[slice_config(0)])], [claim(ask(of="odd"))], Fault.BAD_CONFIG
    ),
    "a guarantee above the limit is an error even while there is no room": Case(
        [], [claim(HALF, config=[slice_config(40)])], Fault.BAD_CONFIG
    ),
    "another driver's config is not read": Case(
        TWO, [claim(ask(), config=[{"opaque": {"driver": NICS, "parameters": {"mtu": 9000}}}])], "r0=gpu-0"
    ),
    # Pools.
    "only the newest generation counts": Case(
        [*one(gpu(0), name="old"), *one(gpu(1), name="new", generation=2)], [claim(ask(**ALL))], "r0=gpu-1"
    ),
    "a pool may span slices": Case(
        [*one(gpu(0), name="x", slices=2), *one(gpu(1), name="y", slices=2)],
        [claim(ask(count=2))],
        "r0=gpu-0 r0=gpu-1",
    ),
    "an incomplete pool is not used": Case(
        [*one(gpu(0), name="old"), *one(gpu(1), name="new", generation=2, slices=2)],
        [claim(ask())],
        Shortage.UNUSABLE_POOL,
    ),
    "a pool with a repeated name is not used": Case(
        one(gpu(0), gpu(0)), [claim(ask())], Shortage.UNUSABLE_POOL
    ),
    "a pool with an unknown field is not used": Case(
        one(gpu(0, fields={"colour": "red"})), [claim(ask())], Shortage.UNUSABLE_POOL
    ),
    "a flawed pool does not hinder a sound one": Case(
        [*one(gpu(0), slices=2), *one(gpu(1), pool="other")], [claim(ask())], "r0=gpu-1"
    ),
    # Shared counters.
    "partitions that do not overlap fit together": Case(
        PARTITIONS, [claim(ask(count=2))], "r0=left r0=right"
    ),
    "partitions that overlap do not": Case(PARTITIONS, [claim(ask(count=3))], Shortage.DEVICES),
    "a partition in use rules out the whole": Case(
        PARTITIONS, [claim(ask(where("size == 4")))], Shortage.NO_COUNTERS, [claim(ask(where("size == 2")))]
    ),
    "counters may be in another slice of the pool": Case(
        [*one(name="x", slices=2, sharedCounters=CARD), *one(partition("all", 4), name="y", slices=2)],
        [claim(ask())],
        "r0=all",
    ),
    "a shared partition draws its counters once": Case(
        one(partition("all", 4, {"allowMultipleAllocations": True}), sharedCounters=CARD),
        [claim(ask(count=2))],
        "r0=all r0=all",
        [claim(ask())],
    ),
    "a partition of a missing counter set is not used": Case(
        one(partition("all", 4)), [claim(ask())], Shortage.UNUSABLE_POOL
    ),
    # Other drivers, and devices that are not local.
    "a GPU and a NIC share a PCIe root": Case(
        [*one(gpu(0, pcieRoot="0"), gpu(1, pcieRoot="1")), *nics(device("nic", pcieRoot="1"))],
        [claim(ask(), ask(of="nic"), constraints=[match(PCIE)])],
        "r0=gpu-1 r1=nic",
        drivers=(OURS, NICS),
    ),
    "a driver that is not ours to allocate is an error": Case(
        [*TWO, *nics(device("nic"))], [claim(ask(), ask(of="nic"))], Fault.OTHER_DRIVER, drivers=(OURS,)
    ),
    "a class of any driver gets only ours": Case(
        [*nics(device("nic"), pool="0"), *TWO, device_class("any")],
        [claim(ask(of="any"))],
        "r0=gpu-0",
        drivers=(OURS,),
    ),
    "an attribute without a domain is in its own driver's": Case(
        [*TWO, *nics(device("nic", index=0))],
        [claim(ask(), ask(of="nic"), constraints=[match("index")])],
        Shortage.DEVICES,
    ),
    "a device for all nodes joins a local one": Case(
        [*TWO, *nics(device("nic"), node="", pool="net", allNodes=True)],
        [claim(ask(), ask(of="nic"))],
        "r0=gpu-0 r1=nic",
    ),
    "a device with a node selector draws the pod to its nodes": Case(
        [
            *RACKS,
            *one(gpu(0)),
            *one(gpu(5), node="b"),
            *nics(device("nic"), node="", pool="net", nodeSelector=in_rack("2")),
        ],
        [claim(ask(), ask(of="nic"))],
        "r0=gpu-5 r1=nic",
    ),
    "each device may name its own nodes": Case(
        [
            *RACKS,
            *nics(
                device("x", {"nodeName": "a"}),
                device("y", {"nodeSelector": in_rack("2")}),
                device("z", {"nodeName": "b"}),
                node="",
                pool="net",
                perDeviceNodeSelection=True,
            ),
        ],
        [claim(ask(of="nic", count=2))],
        "r0=y r0=z",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_rule(name):
    case = CASES[name]
    cluster = cluster_of(*case.objects)
    for each in case.held:
        start(cluster, each, policy="first-fit")

    outcome = place(cluster, pod(), case.claims, policy="first-fit", drivers=case.drivers)

    if isinstance(case.expected, Fault):
        assert isinstance(outcome, Invalid), outcome
        assert outcome.reason is case.expected
        assert "claim team/job" in outcome.message
    elif isinstance(case.expected, Shortage):
        assert isinstance(outcome, NoFit), outcome
        assert case.expected in {each.reason for each in outcome.reasons}
    else:
        assert isinstance(outcome, Placed), outcome
        assert given(outcome) == case.expected
