"""How much of which GPU a ResourceClaim holds, read from its JSON."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

DRIVER = "gpuslice.dev"
_UNITS = {"": 1} | {f"{letter}i": 1024**power for power, letter in enumerate("KMGT", 1)}


class Gpu(NamedTuple):
    node: str
    device: str

    def __str__(self) -> str:
        return f"{self.node}/{self.device}"


class Amount(NamedTuple):
    memory: int
    compute: int

    def __str__(self) -> str:
        return f"{self.memory >> 20}Mi and {self.compute}%"

    def exceeds(self, other: "Amount") -> bool:
        return self.memory > other.memory or self.compute > other.compute


class Quota(NamedTuple):
    """A queue's, in GPUs."""

    guarantee: float
    limit: float


@dataclass(frozen=True)
class Share:
    """The two amounts differ while the node has not answered a resize, and so may have either."""

    gpu: Gpu
    least: Amount
    most: Amount

    def charge(self, capacity: Amount) -> Fraction:
        """In GPUs, as a queue counts them."""
        return max(Fraction(part, whole) for part, whole in zip(self.most, capacity, strict=True))


@dataclass(frozen=True)
class Rest:
    """What a claim's grant says about suspension."""

    generation: int = 0
    asked: str = ""
    """The cause for which the controller wants it suspended."""
    cause: str = ""
    """The cause for which it is suspended, if its node has said so and it has not been told to resume."""
    call_since: float | None = None
    """Since when a CUDA call has waited, by the wall clock."""
    wanted: bool = False
    """A call or its owner wants it to resume."""

    @property
    def keeps_right(self) -> bool:
        return self.cause not in ("Displaced", "Reclaimed")


def rest_of(claim: dict) -> Rest:
    """A claim of the chaos run has one slice."""
    entry = next(iter(claim.get("status", {}).get("devices", ())), {})
    grant = entry.get("data", {})
    new, old = ((grant.get(key) or {}).get("cause", "") for key in ("suspension", "suspensionBefore"))
    activity, answer = grant.get("activity") or {}, _answer(entry)
    cause = new if (new and old) or answer == "True" else old if answer else ""
    cause, since = cause if activity.get("suspended") else "", activity.get("waitingSince")
    wanted = bool(cause and (grant.get("resumeAskedAt") or (since is not None and cause != "Held")))
    return Rest(grant.get("generation", 0), new, cause, since, wanted)


def total(amounts: Iterable[Amount]) -> Amount:
    return Amount(*map(sum, zip(Amount(0, 0), *amounts, strict=True)))


def spanning(gpu: Gpu, *amounts: Amount) -> Share:
    columns = list(zip(*amounts, strict=True))
    return Share(gpu, Amount(*map(min, columns)), Amount(*map(max, columns)))


def capacities(slices: Iterable[dict]) -> dict[Gpu, Amount]:
    return {
        Gpu(each["spec"]["pool"]["name"], device["name"]): Amount(
            *(number(device["capacity"][name]["value"]) for name in Amount._fields)
        )
        for each in slices
        if each["spec"]["driver"] == DRIVER
        for device in each["spec"].get("devices", ())
        if not device.get("taints")
    }


def shares_of(claim: dict, capacity: dict[Gpu, Amount]) -> list[Share]:
    status = claim.get("status", {})
    results = status.get("allocation", {}).get("devices", {}).get("results", ())
    return [_share(each, status.get("devices", ()), capacity) for each in results if each["driver"] == DRIVER]


def asked_by(claim: dict) -> Amount:
    request = claim["spec"]["devices"]["requests"][0].get("exactly", {})
    return Amount(
        *(number(request.get("capacity", {}).get("requests", {}).get(n, "0")) for n in Amount._fields)
    )


def _share(result: dict, entries: Iterable[dict], capacity: dict[Gpu, Amount]) -> Share:
    gpu = Gpu(result["pool"], result["device"])
    consumed = result.get("consumedCapacity")
    amounts = [Amount(*(number(consumed[name]) for name in Amount._fields)) if consumed else capacity[gpu]]
    for entry in entries:
        same = all(entry.get(key) == result.get(key) for key in ("driver", "pool", "device", "shareID"))
        if same and entry.get("data", {}).get("generation"):
            amounts = _after_resizing(entry)
    whole = capacity[gpu]
    return spanning(gpu, *(whole if each.memory == whole.memory else each for each in amounts))


def _after_resizing(entry: dict) -> list[Amount]:
    grant = entry["data"]
    old, new = (Amount(grant[key]["memory"], grant[key]["compute"]) for key in ("before", "figures"))
    return {"True": [new], "False": [old], "": [old, new]}[_answer(entry)]


def _answer(entry: dict) -> str:
    """The status of the node's answer to the latest grant, if it has given one."""
    for each in entry.get("conditions") or ():
        if each["type"] == "Applied" and each.get("observedGeneration") == entry["data"].get("generation"):
            return each["status"]
    return ""


def number(quantity: str) -> int:
    if not (parts := re.fullmatch(r"([0-9]+)([KMGT]i)?", quantity)):
        raise ValueError(f"the checker reads only whole binary quantities, not {quantity!r}")
    return int(parts[1]) * _UNITS[parts[2] or ""]
