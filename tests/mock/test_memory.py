"""What each allocator takes from the mock GPU, and when it gives it back."""

import ctypes
import os
import signal
from multiprocessing import reduction

import pytest
from cuda.bindings import driver as cu

from gpuslice.api.quantity import GIB, MIB
from gpuslice.gpu import mock, mock_record
from gpuslice.gpu.mock_spec import PROFILES
from tests.mock.bindings import (
    A100,
    code,
    forked,
    ok,
    own_process,
    processes,
    properties,
    spin,
    start,
    taken,
    until,
)

LOCATION = cu.CUmemLocationType


def shape(width, height, depth=0, flags=0):
    made = cu.CUDA_ARRAY3D_DESCRIPTOR()
    made.Width, made.Height, made.Depth, made.Flags, made.NumChannels = width, height, depth, flags, 4
    made.Format = cu.CUarray_format.CU_AD_FORMAT_FLOAT
    return made


@pytest.mark.parametrize("model", PROFILES)
@own_process
def test_a_card_gives_all_but_the_drivers_reserve_and_the_contexts_cost(state, model):
    mock.create(state, model)
    start()
    profile = PROFILES[model]
    left = profile.usable - profile.context_cost
    assert ok(cu.cuMemGetInfo()) == [left, profile.usable] == [left, ok(cu.cuDeviceTotalMem(0))]
    assert code(cu.cuMemAlloc(left + 1)) == code(cu.cuMemAlloc(2**64 - 1)) == 2
    ok(cu.cuMemAlloc(left // (2 * MIB) * 2 * MIB))
    assert code(cu.cuMemAlloc(2 * MIB)) == code(cu.cuCtxCreate(None, 0, 0)) == 2


@own_process
def test_large_allocations_take_whole_pages_and_small_ones_share_them(state):
    start()
    large = ok(cu.cuMemAlloc(2 * MIB + 1))
    assert taken() == 4
    small = [ok(cu.cuMemAlloc(1000)) for _ in range(100)]
    assert taken() == 6
    for pointer in (large, *small):
        ok(cu.cuMemFree(pointer))
    assert taken() == 0
    assert code(cu.cuMemFree(large)) == 1


@own_process
def test_pitched_managed_and_host_memory(state):
    start()
    assert ok(cu.cuMemAllocPitch(513, 4096, 4))[1] == 1024
    assert taken() == 4
    ok(cu.cuMemFree(ok(cu.cuMemAllocManaged(100 * GIB, 1))))
    ok(cu.cuMemFreeHost(ok(cu.cuMemAllocHost(GIB))))
    assert taken() == 4


@own_process
def test_copies_and_fills_move_data(state):
    start()
    one, two, back = ok(cu.cuMemAlloc(12)), ok(cu.cuMemAlloc(12)), bytearray(12)
    ok(cu.cuMemcpyHtoD(one, b"abcdefghijkl", 12))
    ok(cu.cuMemsetD32(one, 0x34333231, 1))
    ok(cu.cuMemsetD8(int(one) + 10, 0, 2))
    ok(cu.cuMemcpyDtoD(two, one, 12))
    ok(cu.cuMemcpyDtoH(back, two, 12))
    assert back == b"1234efghij\0\0"
    assert code(cu.cuMemcpyHtoD(one, bytes(13), 13)) == 1
    ok(cu.cuMemsetD8(ok(cu.cuMemAlloc(64 * GIB)), 0, 64 * GIB))  # far more than the host has


@own_process
def test_processes_share_the_card_and_a_killed_ones_memory_returns_though_its_child_lives(state):
    ours, theirs = processes.Pipe()

    def tenant():
        start()
        ok(cu.cuMemAlloc(60 * GIB))
        if os.fork():
            signal.pause()
        theirs.send(code(cu.cuInit(0)))
        ours.close()
        theirs.poll(None)  # until the test ends

    pid = forked(tenant)
    assert ours.recv() == 3  # a child forked after cuInit cannot use CUDA
    start()
    assert code(cu.cuMemAlloc(30 * GIB)) == 2
    os.kill(pid, signal.SIGKILL)
    os.waitpid(pid, 0)
    assert taken() == 0


@own_process
def test_a_context_takes_its_memory_with_it_but_not_pooled_or_virtual_memory(state):
    start()
    context = ok(cu.cuCtxCreate(None, 0, 0))
    ok(cu.cuMemAlloc(GIB))
    ok(cu.cuArray3DCreate(shape(1024, 1024)))
    ok(cu.cuMemAllocAsync(64 * MIB, 0))
    ok(cu.cuMemCreate(2 * MIB, properties(cu.CUmemAllocationProp), 0))
    assert taken() == A100.context_cost / MIB + 1024 + 16 + 66
    ok(cu.cuCtxDestroy(context))
    assert taken() == 66


@own_process
def test_the_primary_context_lasts_until_its_last_release_or_a_reset(state):
    first = start()
    assert int(start()) == int(first)
    ok(cu.cuMemAlloc(GIB))
    ok(cu.cuDevicePrimaryCtxRelease(0))
    assert taken() == 1024
    ok(cu.cuDevicePrimaryCtxReset(0))
    assert ok(cu.cuDevicePrimaryCtxGetState(0))[1] == 0
    assert code(cu.cuMemAlloc(1)) == 709
    start()
    assert taken() == 0


@pytest.mark.parametrize("release_first", [True, False])
@own_process
def test_virtual_memory_lives_until_it_is_both_released_and_unmapped(state, release_first):
    start()
    physical = ok(cu.cuMemCreate(GIB, properties(cu.CUmemAllocationProp), 0))
    address = ok(cu.cuMemAddressReserve(4 * GIB, 0, 0, 0))
    ok(cu.cuMemMap(address, GIB, 0, physical, 0))
    assert code(cu.cuMemMap(address, GIB, 0, physical, 0)) == code(cu.cuMemAddressFree(address, 4 * GIB)) == 1
    ok(cu.cuMemRelease(ok(cu.cuMemRetainAllocationHandle(int(address) + 5))))
    steps = [lambda: cu.cuMemRelease(physical), lambda: cu.cuMemUnmap(address, GIB)]
    ok(steps[not release_first]())
    assert taken() == 1024
    ok(steps[release_first]())
    assert taken() == 0
    ok(cu.cuMemAddressFree(address, 4 * GIB))


@own_process
def test_virtual_memory_is_where_its_properties_say(state):
    start(0)
    ok(
        cu.cuMemCreate(
            GIB, properties(cu.CUmemAllocationProp, LOCATION.CU_MEM_LOCATION_TYPE_HOST_NUMA, 77), 0
        )
    )
    ok(cu.cuMemCreate(GIB, properties(cu.CUmemAllocationProp, ordinal=1), 0))
    assert code(cu.cuMemCreate(MIB, properties(cu.CUmemAllocationProp), 0)) == 1
    assert taken() == 0
    start(1)
    assert taken() == 1024


@own_process
def test_arrays_take_memory_by_their_shape(state):
    start()
    flat = cu.CUDA_ARRAY_DESCRIPTOR()
    flat.Width, flat.Height, flat.NumChannels = 4096, 4096, 1
    flat.Format = cu.CUarray_format.CU_AD_FORMAT_HALF
    arrays = [ok(cu.cuArrayCreate(flat)), ok(cu.cuArray3DCreate(shape(256, 256, 8)))]
    assert taken() == 32 + 8
    arrays.append(ok(cu.cuArray3DCreate(shape(4096, 4096, flags=cu.CUDA_ARRAY3D_SPARSE))))
    mipmap = ok(cu.cuMipmappedArrayCreate(shape(2048, 2048), 3))
    assert taken() == 40 + 64 + 16 + 4
    ok(cu.cuMipmappedArrayDestroy(mipmap))
    for array in arrays:
        ok(cu.cuArrayDestroy(array))
    assert taken() == 0


@own_process
def test_imported_memory_stays_on_its_exporters_account(state):
    ours, theirs = processes.Pipe()

    def exporter():
        start()
        handle = ok(cu.cuIpcGetMemHandle(ok(cu.cuMemAlloc(GIB))))
        theirs.send(ctypes.string_at(handle.getPtr(), 64))
        signal.pause()

    forked(exporter)
    handle = cu.CUipcMemHandle()
    ctypes.memmove(handle.getPtr(), ours.recv(), 64)
    start()
    shareable = properties(cu.CUmemAllocationProp)
    shareable.requestedHandleTypes = kind = (
        cu.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
    )
    descriptor = ok(cu.cuMemExportToShareableHandle(ok(cu.cuMemCreate(GIB, shareable, 0)), kind, 0))
    before = taken()
    pointer = ok(cu.cuIpcOpenMemHandle(handle, 1))
    physical = ok(cu.cuMemImportFromShareableHandle(descriptor, kind))
    assert ok(cu.cuMemGetAddressRange(pointer))[1] == GIB
    assert taken() == before
    ok(cu.cuIpcCloseMemHandle(pointer))
    ok(cu.cuMemRelease(physical))
    assert taken() == before


@pytest.mark.parametrize("last", ["descriptor", "importer"])
@own_process
def test_exported_memory_lives_until_its_descriptor_is_closed_and_its_importer_has_released_it(state, last):
    kind = cu.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
    ours, theirs = processes.Pipe()

    def importer():
        start()
        descriptor = reduction.recv_handle(theirs)
        physical = ok(cu.cuMemImportFromShareableHandle(descriptor, kind))
        os.close(descriptor)
        theirs.send(ok(cu.cuMemGetAllocationPropertiesFromHandle(physical)).location.id)
        theirs.recv()
        theirs.send(ok(cu.cuMemRelease(physical)))
        signal.pause()

    pid = forked(importer)
    start(1)
    shareable = properties(cu.CUmemAllocationProp, ordinal=1)
    shareable.requestedHandleTypes = kind
    physical = ok(cu.cuMemCreate(GIB, shareable, 0))
    descriptor = ok(cu.cuMemExportToShareableHandle(physical, kind, 0))
    reduction.send_handle(ours, descriptor, pid)
    assert ours.recv() == 1
    steps = {"descriptor": lambda: os.close(descriptor), "importer": lambda: (ours.send(0), ours.recv())}
    final = steps.pop(last)
    steps.popitem()[1]()
    ok(cu.cuMemRelease(physical))
    assert [(client.pid, client.memory) for client in mock_record.read(state, 1).clients] == [
        (os.getpid(), A100.context_cost + GIB)
    ]
    final()
    until(lambda: taken() == 0)


@own_process
def test_a_green_context_is_a_context_whose_memory_lives_on_in_the_primary_one(state):
    primary = start()
    green = ok(cu.cuGreenCtxCreate(cu.CUdevResourceDesc(1), 0, 1))
    context, stream = ok(cu.cuCtxFromGreenCtx(green)), ok(cu.cuGreenCtxStreamCreate(green, 1, 0))
    assert int(ok(cu.cuStreamGetCtx(stream))) == int(context) != int(primary)
    assert list(map(int, ok(cu.cuStreamGetCtx_v2(stream)))) == [int(primary), int(green)]
    assert int(ok(cu.cuStreamGetGreenCtx(stream))) == int(green)
    ok(cu.cuCtxPushCurrent(context))
    memory = ok(cu.cuMemAlloc(GIB))
    ok(spin(50, stream))
    ok(cu.cuCtxPopCurrent())
    ok(cu.cuCtxSynchronize())
    ok(cu.cuStreamQuery(stream))
    ok(cu.cuGreenCtxDestroy(green))
    assert (taken(), code(cu.cuCtxPushCurrent(context))) == (1024, 201)
    ok(cu.cuMemFree(memory))
    assert taken() == 0


@own_process
def test_the_32_bit_abis_write_32_bits(state):
    start()
    driver, words = ctypes.CDLL("libcuda.so.1"), (ctypes.c_uint32 * 2)(0, 7)
    assert driver.cuDeviceTotalMem(words, 0) == 0
    assert list(words) == [2**32 - 1, 7]
    if os.uname().machine == "x86_64":
        assert driver.cuMemAlloc(words, 8 * MIB) == 0
        assert (taken(), words[1]) == (8, 7)
        assert driver.cuMemFree(words[0]) == 0
    assert taken() == 0
