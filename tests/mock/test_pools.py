"""Stream-ordered memory: what a pool takes from the GPU, what it reuses, and when it gives memory back."""

from cuda.bindings import driver as cu

from gpuslice.api.quantity import GIB, MIB
from tests.mock.bindings import (
    NOT_READY,
    Flag,
    code,
    new_stream,
    ok,
    own_process,
    properties,
    start,
    taken,
    until,
)

ATTRIBUTE = cu.CUmemPool_attribute
LOCATION = cu.CUmemLocationType


def allocate_and_free(size, stream):
    ok(cu.cuMemFreeAsync(ok(cu.cuMemAllocAsync(size, stream)), stream))


@own_process
def test_a_pool_keeps_freed_memory_until_a_synchronisation_finds_it_over_its_threshold(state):
    start()
    stream, pool = new_stream(), ok(cu.cuDeviceGetDefaultMemPool(0))
    ok(cu.cuMemFreeAsync(ok(cu.cuMemAllocAsync(100 * MIB, stream)), stream))
    assert taken() == 128
    assert (
        int(ok(cu.cuMemPoolGetAttribute(pool, ATTRIBUTE.CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT))) == 128 * MIB
    )
    assert int(ok(cu.cuMemPoolGetAttribute(pool, ATTRIBUTE.CU_MEMPOOL_ATTR_USED_MEM_CURRENT))) == 0
    ok(cu.cuMemPoolSetAttribute(pool, ATTRIBUTE.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, cu.cuuint64_t(64 * MIB)))
    ok(cu.cuStreamSynchronize(stream))
    assert taken() == 64
    ok(cu.cuMemPoolTrimTo(pool, 0))
    assert taken() == 0


@own_process
def test_idle_pool_memory_goes_to_an_allocation_that_needs_it(state):
    start()
    ok(cu.cuMemFreeAsync(ok(cu.cuMemAllocAsync(60 * GIB, 0)), 0))
    ok(cu.cuMemAlloc(60 * GIB))
    assert code(cu.cuMemAllocAsync(60 * GIB, 0)) == 2


@own_process
def test_a_destroyed_pool_lingers_until_its_last_free(state):
    start()
    pool = ok(cu.cuMemPoolCreate(properties(cu.CUmemPoolProps)))
    on_host = ok(cu.cuMemPoolCreate(properties(cu.CUmemPoolProps, LOCATION.CU_MEM_LOCATION_TYPE_HOST_NUMA)))
    pointer = ok(cu.cuMemAllocFromPoolAsync(MIB, pool, 0))
    ok(cu.cuMemAllocFromPoolAsync(GIB, on_host, 0))
    ok(cu.cuMemPoolDestroy(pool))
    assert taken() == 32
    assert code(cu.cuMemAllocFromPoolAsync(MIB, pool, 0)) == 1
    ok(cu.cuMemFree(pointer))
    assert taken() == 0


@own_process
def test_a_pool_fragments(state):
    start()
    blocks = [ok(cu.cuMemAllocAsync(16 * MIB, 0)) for _ in range(8)]
    for block in blocks[::2]:
        ok(cu.cuMemFreeAsync(block, 0))
    ok(cu.cuCtxSynchronize())
    ok(cu.cuMemAllocAsync(10 * MIB, 0))
    assert taken() == 128
    ok(cu.cuMemAllocAsync(17 * MIB, 0))
    assert taken() == 160


@own_process
def test_another_stream_reuses_a_block_only_once_its_free_has_completed(state):
    start()
    first, second, third = new_stream(), new_stream(), new_stream()
    flag = Flag().hold(first)
    allocate_and_free(GIB, first)
    allocate_and_free(GIB // 2, first)
    assert taken() == 1024
    ok(cu.cuMemAllocAsync(GIB, second))
    assert taken() == 2048
    flag.set()
    until(lambda: code(cu.cuStreamQuery(first)) == 0)
    ok(cu.cuMemAllocAsync(GIB, third))
    assert taken() == 2048


@own_process
def test_on_a_full_card_a_stream_takes_a_block_whose_free_is_pending_and_waits_for_it(state):
    start()
    first, second = new_stream(), new_stream()
    flag = Flag().hold(first)
    allocate_and_free(60 * GIB, first)
    assert code(cu.cuMemAllocAsync(80 * GIB, second)) == code(cu.cuMemAlloc(60 * GIB)) == 2
    assert code(cu.cuStreamQuery(second)) == 0
    ok(cu.cuMemAllocAsync(70 * GIB, second))
    assert (taken(), code(cu.cuStreamQuery(second))) == (70 * 1024, NOT_READY)
    flag.set()
    ok(cu.cuStreamSynchronize(second))


@own_process
def test_trimming_skips_frees_that_no_synchronisation_has_observed(state):
    start()
    pool = ok(cu.cuDeviceGetDefaultMemPool(0))
    ok(cu.cuMemPoolSetAttribute(pool, ATTRIBUTE.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, cu.cuuint64_t(2**64 - 1)))
    allocate_and_free(GIB, 0)
    ok(cu.cuStreamQuery(0))
    ok(cu.cuMemPoolTrimTo(pool, 0))
    assert taken() == 1024
    ok(cu.cuStreamSynchronize(0))
    assert taken() == 1024
    ok(cu.cuMemPoolTrimTo(pool, 0))
    assert taken() == 0
