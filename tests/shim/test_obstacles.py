"""The page says what the driver could not checkpoint, from the call that makes it to the one that ends it."""

import pytest

from tests.shim.holding import MANAGED, NCCL, SHARED, Suspender, on_driver, pages_of
from tests.shim.machine import eventually

PRELUDE = """
def on(kind=1): return buffer("iiii", kind, 1, 1, 0)
def physical(): return make("cuMemCreate", 2 * MIB, on(), 0)
def export(symbol, handle):
    file = ctypes.c_int()
    do(symbol, byref(file), handle, 1, 0)
    return file.value
def mapped(handle):
    start = make("cuMemAddressReserve", 2 * MIB, 0, 0, 0)
    do("cuMemMap", start, 2 * MIB, 0, handle, 0)
    return start
class Handle(ctypes.Structure): _fields_ = [("bytes", ctypes.c_uint8 * 64)]
None
"""
# Each: the obstacle, then steps after all of which but the last it is there.
ON_THE_MOCK = {
    "managed memory": (
        MANAGED,
        'a, b = (make("cuMemAllocManaged", MIB, 1) for _ in "ab")',
        'do("cuMemFree_v2", a), do("cuMemFree_v2", alloc(MIB))',
        'do("cuMemFree_v2", b)',
    ),
    "managed memory, until its context goes": (
        MANAGED,
        'own = make("cuCtxCreate_v2", 0, 0)\nmake("cuMemAllocManaged", MIB, 1)',
        'do("cuCtxDestroy_v2", own)',
    ),
    "managed memory on a GPU with no slice": (
        MANAGED,
        'start(1)\na = make("cuMemAllocManaged", MIB, 1)',
        'do("cuMemFree_v2", a), start(0)',
    ),
    "an IPC handle": (
        SHARED,
        'a = alloc(4 * MIB)\n[do("cuIpcGetMemHandle", buffer(""), a + at) for at in (MIB, 2 * MIB)]',
        'do("cuMemFree_v2", a)',
    ),
    "exported memory": (
        SHARED,
        'a = physical()\nat, file = mapped(a), export("cuMemExportToShareableHandle", a)',
        'do("cuMemRelease", a)',
        'do("cuMemUnmap", at, 2 * MIB), memory()',
        "os.close(file)",
    ),
    "an exported pool": (
        SHARED,
        'pool = make("cuMemPoolCreate", on())\nos.close(export("cuMemPoolExportToShareableHandle", pool))',
        'a = make("cuMemAllocFromPoolAsync", MIB, pool, 0)\ndo("cuMemPoolDestroy", pool)',
        'do("cuMemFree_v2", a)',
    ),
}


def follow(program, page, name, obstacle, *steps):
    for step in steps[:-1]:
        program(step)
        assert page.obstacles == obstacle, (name, step)
    program(steps[-1])
    eventually(lambda: not page.obstacles)


def test_an_obstacle_lasts_until_the_driver_can_checkpoint_again(machine):
    program = machine.puppet(machine.add())
    program(PRELUDE)
    suspender = Suspender(machine, program)
    program('do("cuMemRelease", physical()), make("cuMemPoolCreate", on()), make("cuEventCreate", 0)')
    assert not suspender.page.obstacles
    for name, case in ON_THE_MOCK.items():
        follow(program, suspender.page, name, *case)
        suspender.suspend()
        suspender.resume()


def test_another_process_memory_is_an_obstacle_until_it_is_closed_or_unmapped(machine):
    name = machine.add()
    exporter, program = machine.puppet(name), machine.puppet(name)
    exporter(PRELUDE), program(PRELUDE)
    (page,) = pages_of(machine, program)
    handle = exporter('do("cuIpcGetMemHandle", byref(handle := Handle()), alloc(MIB))\nlist(handle.bytes)')
    opening = f'a = make("cuIpcOpenMemHandle_v2", Handle(tuple({handle})), 1)'
    follow(program, page, "IPC", SHARED, opening, 'do("cuIpcCloseMemHandle", a)')
    path = f"/proc/{exporter.pid}/fd/" + str(exporter('export("cuMemExportToShareableHandle", physical())'))
    importing = f'a = make("cuMemImportFromShareableHandle", os.open({path!r}, os.O_RDONLY), 1)'
    steps = importing, 'at = mapped(a)\ndo("cuMemRelease", a)', 'do("cuMemUnmap", at, 2 * MIB)'
    follow(program, page, "import", SHARED, *steps)


def test_an_obstacle_cannot_begin_in_a_held_process(machine):
    program = machine.puppet(machine.add())
    suspender = Suspender(machine, program)
    suspender.suspend()
    program.send('make("cuMemAllocManaged", MIB, 1)')
    suspender.await_call()
    assert not suspender.page.obstacles
    suspender.resume()
    program.receive(60)
    assert suspender.page.obstacles == MANAGED


def test_the_next_agent_is_told_of_obstacles_and_of_the_last_call(own_machine):
    program = own_machine.puppet(own_machine.add())
    program('make("cuMemAllocManaged", MIB, 1)')
    own_machine.kill_agent()
    own_machine.start_agent()
    (page,) = eventually(lambda: pages_of(own_machine, program))
    eventually(lambda: page.obstacles == MANAGED and page.last_call > 1)


# What the mock does not have. Everything succeeds, and every pointer is to managed memory.
MAKERS = """cuMulticastCreate cuImportExternalMemory cuExternalMemoryGetMappedBuffer cuImportExternalSemaphore
    cuIpcOpenEventHandle cuLibraryGetManaged cuModuleGetGlobal_v2 cuMemPoolCreate cuMemPoolImportPointer"""
OTHERS = """cuMemRelease cuDestroyExternalMemory cuMemFree_v2 cuDestroyExternalSemaphore
    cuEventDestroy_v2 cuIpcGetEventHandle cuLibraryUnload cuModuleUnload cuMemPoolDestroy
    cuLogicalEndpointCreate cuLogicalEndpointDestroy cuMemGetHandleForAddressRange"""
AGREEABLE_DRIVER = "\n".join(
    [
        "static long next = 4096;",
        *(f"int {name}(long *made) {{ *made = next += 4096; return 0; }}" for name in MAKERS.split()),
        *(f"int {name}(void) {{ return 0; }}" for name in OTHERS.split()),
        "int cuIpcOpenMemHandle_v2(long *made) { *made = 64; return 0; }",
        "int cuIpcCloseMemHandle(void) { return 0; }",
        "int cuPointerGetAttributes(int n, int *which, int **to) { if (*which == 8) **to = 1; return 0; }",
    ]
)
BEYOND_THE_MOCK = {
    "multicast": (SHARED, 'a = make("cuMulticastCreate", None)', 'do("cuMemRelease", a)'),
    "external memory": (
        SHARED,
        'a = make("cuImportExternalMemory", None)',
        'b = make("cuExternalMemoryGetMappedBuffer", a, None)\ndo("cuDestroyExternalMemory", a)',
        'do("cuMemFree_v2", b)',
    ),
    "a semaphore": (
        SHARED,
        'a = make("cuImportExternalSemaphore", 0)',
        'do("cuDestroyExternalSemaphore", a)',
    ),
    "an opened event": (SHARED, 'a = make("cuIpcOpenEventHandle", Handle())', 'do("cuEventDestroy_v2", a)'),
    "an exported event": (SHARED, 'do("cuIpcGetEventHandle", None, 128)', 'do("cuEventDestroy_v2", 128)'),
    "a pool's pointer": (SHARED, 'a = make("cuMemPoolImportPointer", 0, 0)', 'do("cuMemFree_v2", a)'),
    "a dma-buf": (SHARED, 'do("cuMemGetHandleForAddressRange", 0, 256, 8, 1, 0)', 'do("cuMemFree_v2", 256)'),
    "an endpoint": (SHARED, 'do("cuLogicalEndpointCreate", 3, 0)', 'do("cuLogicalEndpointDestroy", 3)'),
    "memory opened twice": (
        SHARED,
        'a, a = (make("cuIpcOpenMemHandle_v2", Handle(), 1) for _ in "ab")',
        'do("cuIpcCloseMemHandle", a)',
        'do("cuIpcCloseMemHandle", a)',
    ),
    "a library's variable": (MANAGED, 'make("cuLibraryGetManaged", 0, 512, 0)', 'do("cuLibraryUnload", 512)'),
    "a module's variable": (MANAGED, 'make("cuModuleGetGlobal_v2", 0, 512, 0)', 'do("cuModuleUnload", 512)'),
    "a managed pool": (MANAGED, 'a = make("cuMemPoolCreate", buffer("i", 2))', 'do("cuMemPoolDestroy", a)'),
}


def test_obstacles_that_the_mock_cannot_make(machine, build):
    program = on_driver(machine, build, AGREEABLE_DRIVER)
    program(PRELUDE)
    (page,) = pages_of(machine, program)
    for name, case in BEYOND_THE_MOCK.items():
        follow(program, page, name, *case)


STAND_IN_NCCL = """
typedef struct { char bytes[128]; } Id;
static long next;
int ncclCommInitRank(long *made, int size, Id id, int rank) { *made = ++next; return id.bytes[127] != 9; }
int ncclCommInitAll(long *made, int size) { while (size--) made[size] = ++next; return 0; }
int ncclCommSplit(long parent, int colour, int key, long *made) { *made = ++next; return 0; }
int ncclCommDestroy(long handle) { return 0; }
"""
# As PyTorch's library, which is linked to NCCL and loaded in a scope of its own.
FRAMEWORK = """
typedef struct { char bytes[128]; } Id;
int ncclCommInitRank(long *, int, Id, int), ncclCommInitAll(), ncclCommSplit(), ncclCommDestroy();
static long made[8];
int rank(int size, int id, int last) {
    return ncclCommInitRank(made, size, (Id){{id, [127] = last}}, 0) ? -1 : *made;
}
int all(int size) { ncclCommInitAll(made, size, 0); return *made; }
int split(long parent) { ncclCommSplit(parent, 0, 0, made, 0); return *made; }
int destroy(long handle) { return ncclCommDestroy(handle); }
"""
COLLECTIVE = 'launch(kernel("ncclDevKernel_AllReduce"), 0.1), do("cuCtxSynchronize")'


@pytest.fixture
def with_nccl(machine, build):
    nccl = build(STAND_IN_NCCL, "libnccl-0123.so", "-shared", "-fPIC")
    framework = build(FRAMEWORK, "framework.so", "-std=gnu11", "-shared", "-fPIC", nccl)
    program = machine.puppet(machine.add(gpu=0), machine.add(gpu=1))
    program(f"nccl = ctypes.CDLL({str(framework)!r})")
    return program, pages_of(machine, program)[0]


def test_nccl_is_an_obstacle_only_while_ranks_are_in_other_processes(with_nccl):
    program, page = with_nccl
    assert not program('hasattr(ctypes.CDLL(None), "ncclCommInitRank")')
    program(f"nccl.rank(1, 1, 9), nccl.all(2), {COLLECTIVE}")
    assert program("nccl.rank(2, 2, 0)") == -1  # NCCL has refused it.
    assert not page.obstacles
    follow(program, page, "both ranks here", NCCL, "nccl.rank(2, 3, 9)", "nccl.rank(2, 3, 9)")
    steps = "a = nccl.rank(2, 4, 9)", "b = nccl.split(a)\nnccl.destroy(a)", "nccl.destroy(b)"
    follow(program, page, "one rank here", NCCL, *steps)


def test_collectives_of_an_unseen_nccl_are_an_obstacle_unless_they_are_on_several_gpus(with_nccl):
    program, page = with_nccl
    own = 'own = make("cuCtxCreate_v2", 0, 0)\n'
    follow(program, page, "its context goes", NCCL, own + COLLECTIVE, 'do("cuCtxDestroy_v2", own)')
    follow(program, page, "a second GPU", NCCL, COLLECTIVE, "start(1)\n" + COLLECTIVE)
