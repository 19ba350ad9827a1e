"""Memory that the driver takes with no allocation call: modules, kernels, stacks and executable graphs."""

import ctypes
import struct

import pytest
from cuda.bindings import driver as cu

from gpuslice.api.quantity import GIB, MIB
from tests.mock.bindings import (
    busy_ms,
    code,
    free_memory,
    near,
    new_stream,
    ok,
    own_process,
    spin,
    spin_arguments,
    start,
    taken,
)

STACK, FIFO, HEAP = map(cu.CUlimit, range(3))
LOCAL_SIZE = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES
KIB_OF_STACK = 216  # MiB: 108 multiprocessors of 2048 threads
LARGE = b"""
.version 8.0 // .global .b8 comment[999999999];
.extern .global .b8 elsewhere[999999999];
.visible .global .align 8 .b8 table[536870912];
.global .v2 .f32 pairs[1024][65536] = {{1, 2}};
.visible .entry spin(.param .u64 .ptr .global .align 1 nanoseconds) { ld.global.u32 a, [b+999999999]; }
\0"""
DEEP = b"""
.visible .entry spin(.param .u64 nanoseconds) { .local .align 4 .b8 depot[4096]; .local .u32 more[256]; }
.visible .entry shallow() { .local .b8 depot[64]; }
\0"""


def library(image):
    return ok(cu.cuLibraryLoadData(image, None, None, 0, None, None, 0))


def launch(function, stream=0):
    return cu.cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, stream, spin_arguments(1), 0)


def captured(record):
    stream = new_stream()
    ok(cu.cuStreamBeginCapture(stream, cu.CUstreamCaptureMode(0)))
    record(stream)
    return ok(cu.cuStreamEndCapture(stream))


def fill_the_card():
    return ok(cu.cuMemAlloc(free_memory()))


@own_process
def test_a_module_takes_its_variables_until_it_is_unloaded(state):
    start()
    module = ok(cu.cuModuleLoadData(LARGE))
    assert taken() == 1024
    address, size = ok(cu.cuModuleGetGlobal(module, b"pairs"))
    ok(cu.cuMemsetD8(address, 0, size))
    assert (size, code(cu.cuMemFree(address))) == (512 * MIB, 1)
    assert code(cu.cuModuleGetGlobal(module, b"elsewhere")) == 500
    ok(cu.cuModuleUnload(module))
    assert taken() == 0
    assert code(cu.cuModuleLoadData(b".global .b64 huge[4294967296][4294967296];\0")) == 2


@pytest.mark.parametrize("form", ["text", "cubin", "fatbin"])
@own_process
def test_a_module_takes_its_images_size(state, form):
    start()
    size = 4 * MIB
    header = {
        "text": b"",
        "cubin": struct.pack("=4s28xQQ16x", b"\x7fELF", 0, size),
        "fatbin": struct.pack("=IHHQ", 0xBA55ED50, 1, 16, size - 16),
    }[form]
    (state / "image").write_bytes(header.ljust(size))
    ok(cu.cuModuleLoad(bytes(state / "image")))
    assert taken() == 4
    assert code(cu.cuModuleLoad(bytes(state / "missing"))) == 301


@own_process
def test_each_kernel_takes_memory_when_it_is_first_named(state):
    start()
    module = ok(cu.cuModuleLoadData(b"any image\0"))
    for _ in range(2):
        for number in range(128):
            ok(cu.cuModuleGetFunction(module, b"kernel%d" % number))
        assert taken() == 6
    filling = fill_the_card()
    assert 2 in {code(cu.cuModuleGetFunction(module, b"more%d" % number)) for number in range(64)}
    ok(cu.cuMemFree(filling))
    ok(cu.cuModuleUnload(module))
    assert taken() == 0


@pytest.mark.parametrize("need", ["function", "module", "variable", "launch", "graph"])
@own_process
def test_a_library_takes_memory_in_each_context_when_that_first_needs_it(state, need):
    ok(cu.cuInit(0))
    loaded = library(LARGE)
    kernel = ok(cu.cuLibraryGetKernel(loaded, b"spin"))
    for ordinal in (0, 1):
        start(ordinal)
        graph = captured(lambda stream: ok(launch(kernel, stream)))
        call = {
            "function": lambda: cu.cuKernelGetFunction(kernel),
            "module": lambda: cu.cuLibraryGetModule(loaded),
            "variable": lambda: cu.cuLibraryGetGlobal(loaded, b"table"),
            "launch": lambda: launch(kernel),
            "graph": lambda graph=graph: cu.cuGraphInstantiate(graph, 0),
        }[need]
        assert taken() == 0
        filling = fill_the_card()
        assert code(call()) == 2
        ok(cu.cuMemFree(filling))
        assert (code(call()), code(call()), taken()) == (0, 0, 1024)
    ok(cu.cuLibraryUnload(loaded))
    assert (taken(), code(launch(kernel))) == (0, 400)


@own_process
def test_a_kernel_is_not_a_function_though_either_can_be_launched(state):
    start()
    kernel = ok(cu.cuLibraryGetKernel(library(DEEP), b"spin"))
    function = ok(cu.cuKernelGetFunction(kernel))
    assert ok(cu.cuKernelGetName(kernel)) == ok(cu.cuFuncGetName(function)) == b"spin"
    assert ok(cu.cuKernelGetAttribute(LOCAL_SIZE, kernel, 0)) == 5120
    assert ok(cu.cuFuncGetAttribute(LOCAL_SIZE, function)) == 5120
    assert code(cu.cuFuncGetName(int(kernel))) == code(cu.cuKernelGetName(int(function))) == 1
    assert code(cu.cuFuncGetAttribute(LOCAL_SIZE, int(kernel))) == 400
    assert code(cu.cuKernelGetAttribute(LOCAL_SIZE, int(function), 0)) == 400
    ok(launch(kernel))
    ok(launch(function))
    ok(cu.cuCtxSynchronize())
    assert busy_ms(state) == near(2)


@own_process
def test_limits_take_memory_beyond_their_defaults(state):
    start()
    ok(cu.cuCtxSetLimit(STACK, 3072))
    assert taken() == 2 * KIB_OF_STACK
    assert code(cu.cuCtxSetLimit(STACK, 500 << 10)) == code(cu.cuCtxSetLimit(HEAP, 2**64 - 1)) == 2
    assert ok(cu.cuCtxGetLimit(STACK)) == 3072
    ok(cu.cuCtxSetLimit(STACK, 512))
    assert taken() == 0
    for limit in (FIFO, HEAP):
        ok(cu.cuCtxSetLimit(limit, ok(cu.cuCtxGetLimit(limit)) + GIB))
    assert taken() == 2048


@pytest.mark.parametrize("by", ["launch", "graph"])
@own_process
def test_a_kernel_with_large_local_arrays_grows_the_stack_for_good(state, by):
    start()
    module = ok(cu.cuModuleLoadData(DEEP))
    deep, shallow = (ok(cu.cuModuleGetFunction(module, name)) for name in (b"spin", b"shallow"))
    graph = captured(lambda stream: ok(launch(deep, stream)))
    grow = {"launch": lambda: launch(deep), "graph": lambda: cu.cuGraphInstantiate(graph, 0)}[by]
    filling = fill_the_card()
    assert (code(launch(shallow)), code(grow())) == (0, 2)
    ok(cu.cuMemFree(filling))
    assert taken() == 0
    ok(grow())
    ok(launch(shallow))
    ok(cu.cuModuleUnload(module))
    assert (ok(cu.cuCtxGetLimit(STACK)), taken()) == (5120, 4 * KIB_OF_STACK)


@own_process
def test_an_executable_graph_takes_memory_for_its_nodes(state):
    start()
    graph = captured(lambda stream: [ok(spin(1, stream)) for _ in range(2048)])
    first, second = (ok(cu.cuGraphInstantiate(graph, 0)) for _ in range(2))
    assert taken() == 16
    ok(cu.cuGraphExecDestroy(first))
    assert taken() == 8
    ok(cu.cuModuleLoadData(LARGE))
    ok(cu.cuCtxSetLimit(STACK, 2048))
    ok(cu.cuDevicePrimaryCtxReset(0))
    start()
    ok(cu.cuGraphExecDestroy(second))
    assert taken() == 0


@own_process
def test_the_linker_joins_ptx_into_an_image_that_keeps_its_symbols(state):
    start()
    linker = ok(cu.cuLinkCreate(0, None, None))
    for text in (LARGE, DEEP):
        ok(cu.cuLinkAddData(linker, cu.CUjitInputType.CU_JIT_INPUT_PTX, text, len(text), b"", 0, None, None))
    module = ok(cu.cuModuleLoadData(ctypes.string_at(*ok(cu.cuLinkComplete(linker)))))
    ok(cu.cuLinkDestroy(linker))
    assert taken() == 1024
    assert ok(cu.cuFuncGetAttribute(LOCAL_SIZE, ok(cu.cuModuleGetFunction(module, b"shallow")))) == 64
