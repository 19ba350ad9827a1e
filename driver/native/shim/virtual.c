/* Virtual memory management. Physical memory is charged to the device its properties name, whatever the
 * current context, for as long as any handle or mapping keeps it. */
#include "shim.h"

CUresult cuMemCreate(CUmemGenericAllocationHandle *made, size_t size, const CUmemAllocationProp *properties,
                     unsigned long long flags) {
    struct gpu *gpu = NULL;
    if (properties) TRY(gpu_at(properties->location, &(CUdevice){0}, &gpu));
    LOCKED(&pools_lock);
    TRY(reserve(gpu, size));
    CUresult result = DRIVER(cuMemCreate, made, size, properties, flags);
    if (result != CUDA_SUCCESS)
        refund(gpu, size);
    else if (gpu)
        remember((struct block){.space = PHYSICAL, .key = *made, .gpu = gpu, .charge = size, .references = 1});
    return result;
}

/* The lock keeps another thread's new memory, which may be given the same handle, from being taken for this. */
CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
    LOCKED(&pools_lock);
    TRY(DRIVER(cuMemRelease, handle));
    refer(handle, -1);
    return CUDA_SUCCESS;
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle *handle, void *address) {
    TRY(DRIVER(cuMemRetainAllocationHandle, handle, address));
    refer(*handle, +1);
    return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr start, size_t size, size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long flags) {
    LOCKED(&pools_lock);
    TRY(DRIVER(cuMemMap, start, size, offset, handle, flags));
    remember_mapping((struct block){.space = MAPPING, .key = start, .size = size}, handle);
    return CUDA_SUCCESS;
}

/* One call may unmap several neighbouring mappings. */
CUresult cuMemUnmap(CUdeviceptr start, size_t size) {
    LOCKED(&pools_lock);
    TRY(DRIVER(cuMemUnmap, start, size));
    for (uint64_t at = start; at < start + size;) {
        struct block *mapping = take(MAPPING, at);
        if (!mapping) break;
        at += mapping->size;
        settle(mapping, CUDA_SUCCESS);
    }
    return CUDA_SUCCESS;
}

/* We do not follow an array's regions: memory that was mapped into one is charged until the array goes. */
static CUresult note_array_mappings(CUresult result, const CUarrayMapInfo *changes, unsigned count) {
    for (unsigned i = 0; result == CUDA_SUCCESS && i < count; i++) {
        if (changes[i].memOperationType != CU_MEM_OPERATION_TYPE_MAP) continue;
        CUarray array = changes[i].resource.array;
        CUmemGenericAllocationHandle handle = changes[i].memHandle.memHandle;
        remember_mapping((struct block){.space = ARRAY_MAPPING, .key = (uint64_t)array, .second_key = handle, .owner = array},
                         handle);
    }
    return result;
}

CUresult cuMemMapArrayAsync(CUarrayMapInfo *changes, unsigned count, CUstream stream) {
    return note_array_mappings(DRIVER(cuMemMapArrayAsync, changes, count, stream), changes, count);
}

CUresult cuMemMapArrayAsync_ptsz(CUarrayMapInfo *changes, unsigned count, CUstream stream) {
    return note_array_mappings(DRIVER(cuMemMapArrayAsync_ptsz, changes, count, stream), changes, count);
}
