"""Memory that the driver takes by itself counts at once, and is never a neighbour's loss."""

import pytest

from tests.shim.machine import CONTEXT, GIB, GPUS, MIB, eventually, refused

STACK_KIB = 216 * MIB  # What each KiB of stack takes on an A100.
VOCABULARY = """
def image(size): return b".global .b8 table[%d];" % size
def deep(size): return b".entry spin(){ .local .b8 frame[%d]; }" % (1024 + 1024 * (size // (216 * MIB)))
def module(source): return make("cuModuleLoadData", source)
def function(source): return make("cuModuleGetFunction", module(source), b"spin")
def library(source): return make("cuLibraryLoadData", source, *[0] * 6)
def in_library(source): return make("cuLibraryGetKernel", library(source), b"spin")
def graph_of(function): return captured(lambda stream: launch(function, 1, stream))
None
"""
# Each takes about `size` bytes, and can be refused without a trace.
TAKERS = {
    "module": "module(image(size))",
    "stack limit": 'do("cuCtxSetLimit", 0, 1024 + 1024 * (size // (216 * MIB)))',
    "heap limit": 'do("cuCtxSetLimit", 2, size)',
    "kernel's stack": "launch(function(deep(size)), 1)",
    "library kernel's stack": "launch(in_library(deep(size)), 1)",
    "graph's stack": "graph_of(function(deep(size)))",
}
LAZY = {
    "launch": "launch(in_library(image(size)), 1)",
    "function": 'make("cuKernelGetFunction", in_library(image(size)))',
    "module": 'make("cuLibraryGetModule", library(image(size)))',
}


def started(machine, name):
    program = machine.puppet(name)
    program(VOCABULARY)
    return program


def fill_card(machine):
    """A slice with all of the card but 2Gi."""
    profile = GPUS[0].profile
    return machine.puppet(machine.add(profile.memory - profile.reserved - 2 * GIB))


@pytest.mark.parametrize(
    "take", [*TAKERS.values(), *LAZY.values()], ids=[*TAKERS, *map("lazy {}".format, LAZY)]
)
def test_it_is_booked_before_the_call_returns(machine, take):
    name = machine.add(2 * GIB)
    program = started(machine, name)
    program(f"size = GIB\n{take}")
    assert machine.use(name).memory == machine.held(program) > CONTEXT + 3 * STACK_KIB
    with refused():
        program("alloc(GIB)")
    program("alloc(memory()[0])")
    assert machine.held(program) == 2 * GIB


@pytest.mark.parametrize("take", TAKERS.values(), ids=TAKERS)
def test_what_the_slice_cannot_hold_is_refused_and_given_back(machine, take):
    name = machine.add(2 * GIB)
    program = started(machine, name)
    with refused():
        program(f"size = 2 * GIB\n{take}")
    assert machine.use(name).memory == machine.held(program) == CONTEXT
    program(f"size = GIB\n{take}")


@pytest.mark.parametrize(
    ("take", "give"),
    [
        ("made = module(image(GIB))", 'do("cuModuleUnload", made)'),
        ('made = library(image(GIB))\nmake("cuLibraryGetModule", made)', 'do("cuLibraryUnload", made)'),
        ('do("cuCtxSetLimit", 0, 5120)', 'do("cuCtxSetLimit", 0, 1024)'),
        ("module(image(GIB))", 'do("cuDevicePrimaryCtxReset_v2", 0)\nstart()'),
    ],
    ids=["module", "library", "stack", "context"],
)
def test_it_is_refunded_when_it_goes(machine, take, give):
    name = machine.add(2 * GIB)
    program = started(machine, name)
    program(f"{take}\n{give}")
    assert machine.use(name).memory == machine.held(program) == CONTEXT


def test_a_graphs_nodes_are_counted_and_refunded(machine):
    name = machine.add(2 * GIB)
    program = started(machine, name)
    program("spin = kernel()\nmade = captured(lambda s: [launch(spin, 0, s) for _ in range(2000)])")
    assert machine.use(name).memory == machine.held(program) > CONTEXT
    program('do("cuGraphExecDestroy", made)')
    assert machine.use(name).memory == CONTEXT


def test_free_memory_allows_at_once_for_what_no_hook_saw(machine):
    program = started(machine, machine.add(2 * GIB))
    assert program("alloc_unseen(GIB)\nmemory()[0]") == GIB - CONTEXT


def test_a_large_allocation_is_refused_at_once_for_what_no_hook_saw(machine):
    program = started(machine, machine.add(2 * GIB))
    with refused():
        program("alloc_unseen(GIB)\nalloc(GIB)")


@pytest.mark.parametrize("take", LAZY.values(), ids=LAZY)
def test_a_lazy_load_beyond_the_slice_fails_until_there_is_room(machine, take):
    program = started(machine, machine.add(2 * GIB))
    program("in_the_way = alloc(GIB)")
    with refused():
        program(f"size = GIB\n{take}")
    assert machine.busy(program) == 0
    with refused():
        program("kernel()")
    program('do("cuMemFree_v2", in_the_way)\nlaunch(kernel(), 1)')
    assert machine.held(program) <= 2 * GIB


def test_a_neighbour_is_never_refused_for_loads_that_are_tried_again_and_again(machine):
    neighbour, greedy = fill_card(machine), started(machine, machine.add(2 * GIB))
    greedy.send('while True: call("cuModuleLoadData", byref(c_uint64()), image(4 * GIB))\nNone')
    neighbour('size = memory()[1] - 414 * MIB\nfor _ in range(100): do("cuMemFree_v2", alloc(size))\nNone')
    assert greedy.process.poll() is None


def test_a_process_that_keeps_a_neighbours_memory_is_ended_only_when_that_is_needed(machine, capfd):
    neighbour, greedy = fill_card(machine), started(machine, machine.add(2 * GIB))
    with refused():
        greedy(f"size = 4 * GIB\n{LAZY['launch']}")
    neighbour("alloc(40 * GIB)")
    eventually(lambda: machine.status().findings)  # Two audits: longer than its grace.
    assert greedy.process.poll() is None
    neighbour("alloc(memory()[1] - 40 * GIB - 414 * MIB)")
    assert greedy.process.wait() == 137
    assert "claim more memory" in capfd.readouterr().err


@pytest.mark.slow
def test_no_process_is_ended_for_memory_that_it_could_not_have_given_back(machine):
    neighbour, slightly_over = fill_card(machine), started(machine, machine.add(2 * GIB))
    with refused():
        slightly_over(f"alloc(memory()[0])\nsize = 8 * MIB\n{LAZY['launch']}")
    machine.puppet()("alloc(40 * GIB)")
    with refused():
        neighbour("alloc(60 * GIB)")
    assert slightly_over.process.poll() is None


def test_what_the_driver_loads_in_a_call_that_is_not_hooked_is_found_at_the_launch(machine):
    program = started(machine, machine.add(2 * GIB))
    program("spin = kernel()\nalloc_unseen(2 * GIB)")
    with refused():
        program("launch(spin, 1)")


def test_a_card_that_is_full_for_another_reason_refuses_as_it_would_without_us(machine):
    program = started(machine, machine.add(2 * GIB))
    machine.puppet()("alloc(memory()[0])")
    with refused():
        program("alloc(GIB)")


def test_managed_memory_does_not_hide_what_no_hook_saw(machine):
    name = machine.add(4 * GIB)
    program = started(machine, name)
    program('make("cuMemAllocManaged", GIB, 1)\nmodule(image(GIB - MIB))')
    assert machine.use(name).memory == CONTEXT + 2 * GIB
    program("alloc_unseen(GIB)")
    eventually(lambda: machine.use(name).memory == CONTEXT + 3 * GIB)


def test_exported_memory_is_charged_for_as_long_as_it_lives(machine):
    name = machine.add(2 * GIB)
    program = started(machine, name)
    program("""
        handle, file = make("cuMemCreate", GIB, buffer("iiii", 1, 1, 1, 0), 0), ctypes.c_int()
        do("cuMemExportToShareableHandle", byref(file), handle, 1, 0)
        do("cuMemRelease", handle)
    """)
    assert machine.use(name).memory == CONTEXT + GIB == machine.held(program)
    program("os.close(file.value)")
    eventually(lambda: machine.use(name).memory == CONTEXT)


def test_a_green_contexts_allocations_stay_charged_when_it_goes(machine):
    name = machine.add(2 * GIB)
    program = started(machine, name)
    program("""
        green = make("cuGreenCtxCreate", 1, 0, 1)
        do("cuCtxSetCurrent", make("cuCtxFromGreenCtx", green))
        made = alloc(GIB)
        do("cuCtxSetCurrent", context), do("cuGreenCtxDestroy", green)
    """)
    assert machine.use(name).memory == CONTEXT + GIB == machine.held(program)
    program('do("cuMemFree_v2", made)')
    assert machine.use(name).memory == CONTEXT
