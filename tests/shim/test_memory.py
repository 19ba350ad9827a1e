"""Every way to take GPU memory is counted, refused at the slice's edge, and refunded."""

import pytest

from tests.shim.machine import CONTEXT, GIB, MIB, refused

VOCABULARY = """
stream = make("cuStreamCreate", 1)
def synced(*done): do("cuCtxSynchronize")
def on(place=1, device=0): return buffer("iiii", 1, 0, place, device)
def pool(place=1): return make("cuMemPoolCreate", on(place))
def flat(size): return buffer("QQII", 8192, size // 8192 // 16, 0x20, 4)
def cube(size, flags=0): return buffer("QQQIII", 1024, 1024, size >> 22, 0x03, 1, flags)
def node(size): return struct.pack("iiii88xQ", 1, 0, 1, 0, size)
def graph_of(add, *arguments):
    graph = make("cuGraphCreate", 0)
    make(add, graph, 0, 0, *arguments)
    return make("cuGraphInstantiateWithFlags", graph, 0)
def temporary(size):
    return captured(lambda s: do("cuMemFreeAsync", make("cuMemAllocAsync", size, s), s))
None
"""

FREE = 'do("cuMemFree_v2", made)'
FREE_ASYNC = 'synced(do("cuMemFreeAsync", made, stream))'
ALLOCATORS = {
    "plain": ("alloc(size)", FREE),
    "pitched": ('make("cuMemAllocPitch_v2", byref(c_uint64()), 65536 - 100, size // 65536, 4)', FREE),
    "managed": ('make("cuMemAllocManaged", size, 1)', FREE),
    "stream-ordered": ('make("cuMemAllocAsync", size, stream)', FREE_ASYNC),
    "stream-ordered, per thread": (
        'make("cuMemAllocAsync_ptsz", size, 0)',
        'do("cuMemFreeAsync_ptsz", made, 0)\ndo("cuStreamSynchronize_ptsz", 0)',
    ),
    "stream-ordered, freed plainly": ('make("cuMemAllocAsync", size, stream)', f"synced({FREE})"),
    "plain, freed in a stream": ("alloc(size)", FREE_ASYNC),
    "pool": ('make("cuMemAllocFromPoolAsync", size, pool(), stream)', FREE_ASYNC),
    "pool, per thread": ('make("cuMemAllocFromPoolAsync_ptsz", size, pool(), stream)', FREE_ASYNC),
    "virtual": ('make("cuMemCreate", size, on(), 0)', 'do("cuMemRelease", made)'),
    "array": ('make("cuArrayCreate_v2", flat(size))', 'do("cuArrayDestroy", made)'),
    "3D array": ('make("cuArray3DCreate_v2", cube(size))', 'do("cuArrayDestroy", made)'),
    "mipmap": ('make("cuMipmappedArrayCreate", cube(size), 1)', 'do("cuMipmappedArrayDestroy", made)'),
}


@pytest.fixture
def name(machine):
    return machine.add(2 * GIB)


@pytest.fixture
def program(machine, name):
    puppet = machine.puppet(name)
    puppet(VOCABULARY)
    return puppet


@pytest.mark.parametrize(("allocate", "free"), ALLOCATORS.values(), ids=ALLOCATORS)
def test_an_allocator_is_counted_refused_and_refunded(machine, name, program, allocate, free):
    program(f"size = GIB\nmade = {allocate}")
    assert machine.use(name).memory == CONTEXT + GIB
    with refused():
        program(allocate)
    assert machine.use(name).memory == CONTEXT + GIB >= machine.held(program)
    program(free)
    assert machine.use(name).memory == CONTEXT == machine.held(program)
    program(allocate)


@pytest.mark.parametrize("allocate", [allocate for allocate, _ in ALLOCATORS.values()][:4])
def test_an_absurd_size_is_refused_and_costs_nothing(machine, name, program, allocate):
    with refused():
        program(f"size = (1 << 64) - 1\n{allocate}")
    assert machine.use(name).memory == CONTEXT


def test_a_slice_can_be_filled_to_the_byte(machine, program):
    program("alloc(memory()[0])")
    assert machine.held(program) == 2 * GIB
    with refused():
        program("alloc(1)")


def test_the_drivers_rounding_cannot_be_used_to_pass_the_limit(machine, program):
    with refused():
        program("while True: alloc(2 * MIB + 1)")
    assert 2 * GIB - 4 * MIB <= machine.held(program) <= 2 * GIB


def test_the_drivers_own_refusal_is_passed_on_and_refunded(machine, name, program):
    with refused(1):
        program('make("cuMemAllocManaged", GIB, 99)')
    assert machine.use(name).memory == CONTEXT


def test_freeing_an_unknown_pointer_is_the_drivers_business(machine, name, program):
    pointer = program("alloc(GIB)")
    with refused(1):
        program(f'do("cuMemFree_v2", {pointer + 512})')
    assert machine.use(name).memory == CONTEXT + GIB


def test_mipmap_levels_are_counted(machine, name, program):
    program('make("cuMipmappedArrayCreate", cube(GIB), 5)')
    assert machine.use(name).memory >= machine.held(program) > CONTEXT + GIB + GIB // 8


def test_host_memory_costs_nothing(machine, name, program):
    program('make("cuMemCreate", 4 * GIB, on(place=3), 0)\nmake("cuMemAllocHost_v2", 64 * MIB)')
    assert machine.use(name).memory == CONTEXT


def test_the_32_bit_allocators_are_refused(program):
    with refused(801):
        program('make("cuMemAlloc", MIB)')


def test_physical_memory_is_charged_until_it_is_both_released_and_unmapped(machine, name, program):
    program("""
        base = make("cuMemAddressReserve", GIB, 0, 0, 0)
        for half in (0, GIB // 2):
            handle = make("cuMemCreate", GIB // 2, on(), 0)
            do("cuMemMap", base + half, GIB // 2, 0, handle, 0)
            do("cuMemRelease", handle)
        again = make("cuMemRetainAllocationHandle", base)
    """)
    assert machine.use(name).memory == CONTEXT + GIB
    program('do("cuMemUnmap", base, GIB)')
    assert machine.use(name).memory == CONTEXT + GIB // 2 == machine.held(program)
    program('do("cuMemRelease", again)')
    assert machine.use(name).memory == CONTEXT


def test_physical_memory_is_charged_to_the_device_it_names(machine):
    first, second = machine.add(gpu=0), machine.add(gpu=1)
    machine.puppet(first, second)(VOCABULARY + 'make("cuMemCreate", GIB, on(device=1), 0)')
    assert (machine.use(first).memory, machine.use(second).memory) == (CONTEXT, GIB)


def test_what_a_pool_keeps_is_charged_and_is_taken_back_before_anything_is_refused(machine, name, program):
    program("""
        do("cuMemPoolSetAttribute", make("cuDeviceGetDefaultMemPool", 0), 4, byref(c_uint64(1 << 60)))
        synced(do("cuMemFreeAsync", make("cuMemAllocAsync", GIB, stream), stream))
    """)
    assert machine.use(name).memory == CONTEXT + GIB == machine.held(program)
    program('synced(do("cuMemFreeAsync", make("cuMemAllocAsync", GIB, stream), stream))')
    program("alloc(GIB + 64 * MIB)")
    assert machine.use(name).memory == CONTEXT + GIB + 64 * MIB == machine.held(program)


def test_a_destroyed_pools_live_allocations_stay_charged(machine, name, program):
    program(
        'own = pool()\nmade = make("cuMemAllocFromPoolAsync", GIB, own, stream)\ndo("cuMemPoolDestroy", own)'
    )
    assert machine.use(name).memory == CONTEXT + GIB
    program(FREE_ASYNC)
    assert machine.use(name).memory == CONTEXT


GRAPHS = {
    "captured": "temporary(size)",
    "allocation node": 'graph_of("cuGraphAddMemAllocNode", buffer("112s", node(size)))',
    "any node": 'graph_of("cuGraphAddNode", buffer("i12x112s", 10, node(size)))',
    "any node v2": 'graph_of("cuGraphAddNode_v2", 0, buffer("i12x112s", 10, node(size)))',
}


@pytest.mark.parametrize("build", GRAPHS.values(), ids=GRAPHS)
@pytest.mark.parametrize("run", ["cuGraphLaunch", "cuGraphLaunch_ptsz", "cuGraphUpload"])
def test_a_graphs_memory_is_charged_when_the_driver_takes_it(machine, name, program, build, run):
    with refused():
        program(f"size = 3 * GIB\n{build}")
    program(f"size = GIB\ngraph = {build}\nin_the_way = alloc(GIB)")
    with refused():
        program(f'do("{run}", graph, stream)')
    assert machine.use(name).memory == CONTEXT + GIB == machine.held(program)
    program(f'do("cuMemFree_v2", in_the_way)\ndo("{run}", graph, stream)')
    assert machine.use(name).memory == CONTEXT + GIB == machine.held(program)


def test_what_a_pool_keeps_is_taken_back_for_a_graph(machine, name, program):
    program("""
        do("cuMemPoolSetAttribute", make("cuDeviceGetDefaultMemPool", 0), 4, byref(c_uint64(1 << 60)))
        synced(do("cuMemFreeAsync", make("cuMemAllocAsync", GIB, stream), stream))
        do("cuGraphLaunch", temporary(GIB), stream)
    """)
    assert machine.use(name).memory == CONTEXT + GIB == machine.held(program)


def test_trimming_graph_memory_refunds_it(machine, name, program):
    program('synced(do("cuGraphLaunch", temporary(GIB), stream))\ndo("cuDeviceGraphMemTrim", 0)')
    assert machine.use(name).memory == CONTEXT


@pytest.mark.parametrize(
    "create",
    ['make("cuCtxCreate_v2", 0, 0)', 'make("cuCtxCreate_v3", 0, 0, 0, 0)', 'make("cuCtxCreate_v4", 0, 0, 0)'],
)
def test_each_context_is_charged_and_takes_its_memory_with_it(machine, name, program, create):
    program(f"second = {create}\nalloc(GIB)")
    assert machine.use(name).memory == 2 * CONTEXT + GIB
    with refused():
        program(create)
    assert machine.held(program) == 2 * CONTEXT + GIB
    program('do("cuCtxDestroy_v2", second)')
    assert machine.use(name).memory == CONTEXT


def test_the_primary_context_is_charged_once_and_until_its_last_release(machine, name, program):
    program('start()\nalloc(GIB)\ndo("cuDevicePrimaryCtxRelease_v2", 0)')
    assert machine.use(name).memory == CONTEXT + GIB
    program('launch(kernel(), 20)\ndo("cuDevicePrimaryCtxRelease_v2", 0)')
    assert machine.use(name).memory == 0
    program('start()\nalloc(GIB)\nlaunch(kernel(), 1)\ndo("cuDevicePrimaryCtxReset_v2", 0)')
    assert machine.use(name).memory == 0


def test_a_green_context_pays_for_the_primary_one_under_it(machine, name):
    program = machine.puppet(name, started=False)
    program('do("cuInit", 0)\ngreen = make("cuGreenCtxCreate", 1, 0, 1)')
    assert machine.use(name).memory == CONTEXT == machine.held(program)
    program('do("cuGreenCtxDestroy", green)')
    assert machine.use(name).memory == 0


def test_memory_held_beside_a_new_context_is_not_taken_for_its_cost(machine, name):
    early = machine.puppet(name, started=False)
    early('do("cuInit", 0)\nmake("cuMemCreate", GIB, buffer("iiii", 1, 0, 1, 0), 0)\nstart()')
    machine.puppet(name)
    assert machine.use(name).memory == GIB + 2 * CONTEXT


def test_a_slice_too_small_for_a_context_gets_none(machine):
    program = machine.puppet(machine.add(CONTEXT - MIB), started=False)
    with refused():
        program("start()")
    assert machine.held(program) == 0


def test_cuda_reports_the_slice(program):
    program("alloc(GIB)")
    assert program("memory()") == [GIB - CONTEXT, 2 * GIB]
    assert program('make("cuDeviceTotalMem_v2", 0)') == 2 * GIB


def test_a_null_output_is_left_alone(program):
    assert program('make("cuMemGetInfo_v2", 0)') == 2 * GIB - CONTEXT
    assert program('total = c_uint64()\ndo("cuMemGetInfo_v2", 0, byref(total))\ntotal.value') == 2 * GIB


def test_the_limit_is_for_all_of_a_slices_processes_together(machine, name, program):
    other = machine.puppet(name)
    program("made = alloc(GIB)")
    assert other("memory()[0]") == GIB - 2 * CONTEXT
    for _ in range(50):  # A free is not answered, and must still be heard of before the next request.
        with refused():
            other("alloc(GIB)")
        program(FREE)
        other('do("cuMemFree_v2", alloc(GIB))')
        program("made = alloc(GIB)")


def test_threads_racing_for_the_last_bytes_get_exactly_what_there_is(machine, program):
    got = program("""
        from concurrent.futures import ThreadPoolExecutor
        def grab(_):
            do("cuCtxSetCurrent", context)
            return call("cuMemAlloc_v2", byref(c_uint64()), 64 * MIB)
        list(ThreadPoolExecutor(8).map(grab, range(64))).count(0)
    """)
    assert got == (2 * GIB - CONTEXT) // (64 * MIB)


def test_two_slices_of_one_gpu_add_up(machine):
    names = machine.add(GIB), machine.add(2 * GIB)
    program = machine.puppet(*names)
    assert program("memory()") == [3 * GIB - CONTEXT, 3 * GIB]
    with refused():
        program("alloc(3 * GIB)")
    assert sum(machine.use(name).memory for name in names) == CONTEXT
    program('do("cuMemFree_v2", alloc(memory()[0]))')
    assert sum(machine.use(name).memory for name in names) == CONTEXT


def test_each_gpu_has_its_own_limit_however_cuda_numbers_them(machine):
    program = machine.puppet(machine.add(GIB, gpu=0), machine.add(3 * GIB, gpu=1), started=False)
    program('os.environ["CUDA_VISIBLE_DEVICES"] = "1,0"')
    assert program("[(start(device), memory()[1])[1] for device in (0, 1)]") == [3 * GIB, GIB]


def test_a_gpu_that_is_not_sliced_is_left_whole(machine, name, program):
    program("start(1)\nalloc(40 * GIB)\nlaunch(kernel(), 1)")
    assert program("memory()[1]") > 70 * GIB
    assert machine.use(name).memory == CONTEXT


def test_a_full_slice_reuses_a_block_whose_free_is_still_queued(machine, program):
    program("""
        spin, made = kernel(), make("cuMemAllocAsync", GIB, stream)
        launch(spin, 100, stream), do("cuMemFreeAsync", made, stream)
        make("cuMemAllocAsync", GIB, make("cuStreamCreate", 1))
    """)
    assert machine.held(program) == CONTEXT + GIB


def test_our_own_pool_calls_do_not_break_a_capture(machine, program):
    """An allocation that the slice refuses trims the pools, whatever another stream is doing."""
    program("""
        spin = kernel()
        synced(do("cuMemFreeAsync", make("cuMemAllocAsync", GIB, stream), stream))
        held = make("cuMemAllocAsync", GIB, stream)
        def record(capturing):
            launch(spin, 1, capturing)
            assert call("cuMemAllocAsync", byref(c_uint64()), GIB, stream) == 2
        synced(do("cuGraphLaunch", captured(record), stream))
    """)
    assert machine.busy(program) == pytest.approx(0.001)
