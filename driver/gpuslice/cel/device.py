"""A device as the variable `device` shows it.

Nothing is copied out of the device until an expression reads it, so 40,000 views cost next to no memory.
"""

from collections.abc import Hashable, Mapping
from functools import lru_cache

from gpuslice.api.resource import Attribute, Capacity, Device
from gpuslice.cel.errors import Failure, closest, shown
from gpuslice.cel.library.amounts import capacity_value, read_semver
from gpuslice.cel.values import Domains, Value

# The fields and keys that lead from `device` to a part of it: ("attributes", "gpuslice.dev", "index").
Path = tuple[str, ...]

NAMED = ("attributes", "capacity")
# Two stand-ins, so that these usual forms do not count as reading every attribute, uuid and all.
DOMAINS = "domains"  # (DOMAINS, "attributes") is what `"name" in device.attributes` looks at.
OWN_DOMAIN = "\ud800"  # The key in `device.attributes[device.driver]`. No literal can spell it.

_GATHERING_COST = 50
_version = lru_cache(maxsize=1024)(read_semver)


class DeviceView:
    __slots__ = ("device", "driver")

    def __init__(self, driver: str, device: Device) -> None:
        self.driver, self.device = driver, device

    def read(self, path: Path) -> Value:
        if path[1:2] == (OWN_DOMAIN,):
            path = (path[0], self.driver, *path[2:])
        if len(path) == 3:
            entry = self._entry(*path)
            if entry is None:
                raise Missing(self, path)
            return _value(entry)
        match path:
            case (first, section) if first == DOMAINS:
                return tuple(self.domains(section))
            case ("driver",):
                return self.driver
            case ("allowMultipleAllocations",):
                return self.device.allow_multiple_allocations
            case (section, domain):
                return {
                    name: _value(entry) for where, name, entry in self._entries(section) if where == domain
                }
            case (section,):
                return Domains({domain: self.read((section, domain)) for domain in self.domains(section)})
        return {field: self.read((field,)) for field in ("driver", "allowMultipleAllocations", *NAMED)}

    def has(self, path: Path) -> bool:
        """Whether the device has the attribute or capacity at a path of three parts."""
        return self._entry(*path) is not None

    def fingerprint(self, path: Path) -> Hashable:
        """Equal for two devices of one driver only if `read` is. A string attribute's is its text."""
        if len(path) == 3:
            entry = self._entry(*path)
            if isinstance(entry, Attribute):
                return entry if entry.string is None else entry.string
            return entry and entry.value
        if not path:
            return tuple(self.fingerprint((field,)) for field in ("allowMultipleAllocations", *NAMED))
        if path[0] == DOMAINS:
            return tuple(self.domains(path[1]))
        if path[0] in NAMED:
            within = self.driver if path[1:] == (OWN_DOMAIN,) else path[-1]
            return tuple(each for each in self._entries(path[0]) if len(path) == 1 or each[0] == within)
        return self.device.allow_multiple_allocations

    def paths(self) -> list[Path]:
        """Of all its attributes and capacities."""
        return [(section, domain, name) for section in NAMED for domain, name, _ in self._entries(section)]

    def domains(self, section: str) -> list[str]:
        return list(dict.fromkeys([key.rpartition("/")[0] or self.driver for key in self._section(section)]))

    def _section(self, section: str) -> Mapping[str, Attribute | Capacity]:
        return self.device.attributes if section == "attributes" else self.device.capacity

    def _entry(self, section: str, domain: str, name: str) -> Attribute | Capacity | None:
        entries, domain = self._section(section), self.driver if domain == OWN_DOMAIN else domain
        entry = entries.get(name) if domain == self.driver and "/" not in name else None
        return entry or entries.get(f"{domain}/{name}")

    def _entries(self, section: str) -> list[tuple[str, str, Attribute | Capacity]]:
        """A name with no domain is in the driver's."""
        split = ((key.rpartition("/"), entry) for key, entry in self._section(section).items())
        return [(domain or self.driver, name, entry) for (domain, _, name), entry in split]


def reading_cost(path: Path) -> int:
    """The steps that `read` or `fingerprint` takes. A domain, or the whole device, has up to 32 entries."""
    if len(path) < 3 and (not path or path[0] in NAMED):
        return _GATHERING_COST
    return _GATHERING_COST // 5 if path[0] == DOMAINS else 2


def _value(entry: Attribute | Capacity) -> Value:
    if isinstance(entry, Capacity):
        return capacity_value(entry.value)
    for value in (entry.string, entry.integer, entry.boolean):
        if value is not None:
            return value
    if entry.version is None:
        raise Failure("an attribute has no int, bool, string or version: its driver must give it one")
    return _version(entry.version)


def spell(path: Path) -> str:
    section, domain, name = (part[:100] for part in path)
    return f'device.{section}["{domain}"]' + (f".{name}" if name.isidentifier() else f'["{name}"]')


def likely_meant(path: Path, known: list[Path]) -> Path | None:
    """The known attribute or capacity that an unknown one is most likely a slip for."""
    section, domain, name = path
    near = closest(name.rpartition("/")[2], {each[2] for each in known})
    return min(
        (each for each in known if each[2] == near),
        key=lambda each: (each[0] != section, each[1] != domain),
        default=None,
    )


class Missing(Failure):
    """Finds its suggestion only when shown, as most such errors are absorbed."""

    def __str__(self) -> str:
        device, path = self.args
        cause = f"it has no {spell(path)}"
        if near := likely_meant(path, device.paths()):
            return f"{cause}: did you mean {spell(near)}?"
        if path[1] not in device.domains(path[0]):
            return f"{cause}, nor anything under {shown(path[1])}: test device.driver first, with &&"
        names = ", ".join(name for *place, name in device.paths() if tuple(place) == path[:2])
        return f"{cause}, only {names}: if some devices lack it, test with has() first, or use .?"
