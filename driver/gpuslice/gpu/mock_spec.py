"""Describes what a node of mock GPUs is made of. No library is loaded, and no file is touched."""

import re
import uuid

from msgspec import Struct

from gpuslice.api.errors import BadInput
from gpuslice.api.quantity import MIB

DRIVER_VERSION = "620.70.05"
CUDA_VERSION = 13050
MOST_GPUS = 16

# The drivers that a spec may name after an @, with their CUDA versions. Checkpoints came with 570.
_OLDER_DRIVERS = {"565": ("565.57.01", 12070), "570": ("570.86.15", 12080)}

# A MIG profile's name, and how many of the card's 7 compute and 8 memory slices it takes.
_MIG_80GB = {
    "1g.10gb": (1, 1),
    "1g.20gb": (1, 2),
    "2g.20gb": (2, 2),
    "3g.40gb": (3, 4),
    "4g.40gb": (4, 4),
    "7g.80gb": (7, 8),
}
_MIG_MEMORY_SLICE = 9984 * MIB
_GROUP = re.compile(r"(?:([0-9]{1,4})x)?([A-Za-z0-9]+)(?::(.+))?")


class Costs(Struct, frozen=True):
    """Says what the driver and the card take for each thing. These are estimates, for calibration to replace.

    Times are in nanoseconds, rates in bytes a second and sizes in bytes. The order is that of `struct costs`
    and then `struct checkpoint_costs` in native/mock/device.h.
    """

    launch: int = 2_500  # of the calling thread's time, as are the next two
    event_record: int = 1_500
    query: int = 700
    event_on_gpu: int = 1_000
    launch_overlap: int = 2_000  # what programmatic stream serialization saves
    turn: int = 2_000_000
    switch: int = 25_000
    copy_latency: int = 2_000
    device_copy_rate: int = 500 * 10**9
    host_copy_rate: int = 25 * 10**9
    peer_copy_rate: int = 25 * 10**9
    process_query: int = 2_000_000  # each call for one of NVML's lists of processes
    sample_period: int = 166_667_000  # of NVML's utilisation by process
    sample_delay: int = 50_000_000
    kernel_code: int = 48 << 10
    graph_node: int = 4 << 10
    checkpoint_latency: int = 10_000_000  # of a checkpoint or a restore, besides its copy
    checkpoint_rate: int = 6 * 10**9
    restore_rate: int = 6 * 10**9


class Profile(Struct, frozen=True):
    """Describes a model of card. `memory` includes `reserved`, which the driver keeps for itself."""

    product_name: str
    architecture: str
    compute_capability: tuple[int, int]
    multiprocessors: int
    memory: int
    reserved: int
    context_cost: int
    nvlinks: int = 0
    nvswitch: bool = False
    mig: bool = False
    threads_per_multiprocessor: int = 2048
    costs: Costs = Costs()

    @property
    def usable(self) -> int:
        return self.memory - self.reserved


PROFILES = {
    "T4": Profile(
        "Tesla T4",
        "Turing",
        (7, 5),
        40,
        15360 * MIB,
        448 * MIB,
        102 * MIB,
        threads_per_multiprocessor=1024,
        costs=Costs(host_copy_rate=12 * 10**9, peer_copy_rate=12 * 10**9),
    ),
    "L4": Profile(
        "NVIDIA L4", "Ada", (8, 9), 58, 23034 * MIB, 474 * MIB, 186 * MIB, threads_per_multiprocessor=1536
    ),
    "A100": Profile(
        "NVIDIA A100 80GB PCIe", "Ampere", (8, 0), 108, 81920 * MIB, 768 * MIB, 414 * MIB, 12, mig=True
    ),
    "H100": Profile(
        "NVIDIA H100 80GB HBM3", "Hopper", (9, 0), 132, 81559 * MIB, 471 * MIB, 520 * MIB, 18, True, True
    ),
}


class MigInstance(Struct, frozen=True):
    """Describes a MIG instance, which has its own memory and time. `index` counts those of one card."""

    index: int
    uuid: str
    profile: str
    slices: int
    memory: int


class MockGpu(Struct, frozen=True):
    """Describes one card. Two neighbours share a PCIe root, and four a NUMA node.

    A100s are bridged by NVLink in pairs (`nvlink_peer`); H100s all hang on one NVSwitch.
    """

    index: int
    uuid: str
    profile: Profile
    nvlink_peer: int | None = None
    instances: tuple[MigInstance, ...] = ()
    driver_version: str = DRIVER_VERSION
    cuda_version: int = CUDA_VERSION

    @property
    def numa_node(self) -> int:
        return self.index // 4

    @property
    def root_bus(self) -> int:
        return 0x10 * (self.index // 2 + 1)

    @property
    def bus(self) -> int:
        return self.root_bus + 1 + self.index % 2

    @property
    def pcie_root(self) -> str:
        return f"pci0000:{self.root_bus:02x}"

    @property
    def pci_address(self) -> str:
        return f"0000:{self.bus:02x}:00.0"


def parse(spec: str, seed: str = "") -> tuple[MockGpu, ...]:
    """Returns the cards of `2xA100,2xL4`, or with MIG instances, `A100:3g.40gb+2g.20gb,T4`.

    `2xA100@565` has an older driver. UUIDs follow from `seed` and position, so give each node a seed of
    its own, such as its name.
    """
    groups, at, older = spec.partition("@")
    driver = _OLDER_DRIVERS.get(older.strip()) if at else (DRIVER_VERSION, CUDA_VERSION)
    if driver is None:
        raise BadInput(f"mock GPUs {spec[:80]!r}: no such driver; end with @{' or @'.join(_OLDER_DRIVERS)}")
    cards = [card for group in groups.split(",") for card in _parse_group(group.strip())]
    if len(cards) > MOST_GPUS:
        raise BadInput(f"mock GPUs {spec[:80]!r}: that is {len(cards)} GPUs; a node has {MOST_GPUS} at most")
    gpus = []
    for index, (profile, partition) in enumerate(cards):
        peer = index ^ 1
        bridged = profile.nvlinks and not profile.nvswitch and peer < len(cards) and cards[peer][0] == profile
        instances = tuple(
            MigInstance(
                position,
                _uuid("MIG", seed, index, position),
                name,
                _MIG_80GB[name][0],
                _MIG_80GB[name][1] * _MIG_MEMORY_SLICE,
            )
            for position, name in enumerate(partition)
        )
        gpus.append(
            MockGpu(index, _uuid("GPU", seed, index), profile, peer if bridged else None, instances, *driver)
        )
    return tuple(gpus)


def _parse_group(group: str) -> list[tuple[Profile, list[str]]]:
    where = f"mock GPUs {group[:80]!r}"
    form = _GROUP.fullmatch(group)
    if form is None or int(form[1] or 1) == 0:
        raise BadInput(f"{where}: write a count and a model, such as 2xA100 or 2xA100,2xL4")
    profile = PROFILES.get(form[2].upper())
    if profile is None:
        raise BadInput(f"{where}: there is no such model; choose from {', '.join(PROFILES)}")
    partition = form[3].split("+") if form[3] else []
    if partition and not profile.mig:
        raise BadInput(f"{where}: that model has no MIG; use A100 or H100")
    if not set(partition) <= _MIG_80GB.keys():
        raise BadInput(f"{where}: unknown MIG profile; join some of {', '.join(_MIG_80GB)} with +")
    if sum(_MIG_80GB[name][0] for name in partition) > 7 or sum(_MIG_80GB[name][1] for name in partition) > 8:
        raise BadInput(f"{where}: those MIG instances exceed the card's 7g and 80gb; leave one out")
    return [(profile, partition)] * int(form[1] or 1)


def _uuid(prefix: str, seed: str, *position: int) -> str:
    return f"{prefix}-{uuid.uuid5(uuid.NAMESPACE_OID, f'gpuslice mock {seed!r} {position}')}"
