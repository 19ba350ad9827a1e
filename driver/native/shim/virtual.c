/* Virtual memory management. Physical memory is charged to the device its properties name, whatever the
 * current context, for as long as any handle or mapping keeps it. */
#include "shim.h"

CUresult cuMemCreate(CUmemGenericAllocationHandle *made, size_t size, const CUmemAllocationProp *properties,
                     unsigned long long flags) {
    struct gpu *gpu = NULL;
    if (properties) TRY(gpu_at(properties->location, &(CUdevice){0}, &gpu));
    TRY(reserve(gpu, size));
    CUresult result = PATIENTLY(gpu, size, DRIVER(cuMemCreate, made, size, properties, flags));
    if (result != CUDA_SUCCESS)
        refund(gpu, size);
    else
        remember((struct block){.space = PHYSICAL, .key = *made, .gpu = gpu, .charge = size, .references = 1});
    return result;
}

/* Another process's memory, or several processes', is not charged. The driver may give the same handle twice. */
static CUresult note_shared(CUmemGenericAllocationHandle handle) {
    struct block *known = physical_memory(handle);
    refer(known, +1);
    if (!known) remember((struct block){.space = PHYSICAL, .key = handle, .references = 1, .obstacles = HAS_SHARED_HANDLES});
    return CUDA_SUCCESS;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *opened, void *shared, CUmemAllocationHandleType type) {
    TRY(DRIVER(cuMemImportFromShareableHandle, opened, shared, type));
    return note_shared(*opened);
}

CUresult cuMulticastCreate(CUmemGenericAllocationHandle *made, const CUmulticastObjectProp *properties) {
    TRY(DRIVER(cuMulticastCreate, made, properties));
    return note_shared(*made);
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
    struct block *physical = physical_memory(handle);
    TRY(DRIVER(cuMemRelease, handle));
    refer(physical, -1);
    return CUDA_SUCCESS;
}

CUresult cuMemExportToShareableHandle(void *shared, CUmemGenericAllocationHandle handle, CUmemAllocationHandleType type,
                                      unsigned long long flags) {
    TRY(DRIVER(cuMemExportToShareableHandle, shared, handle, type, flags));
    share(physical_memory(handle));
    return CUDA_SUCCESS;
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle *handle, void *address) {
    TRY(DRIVER(cuMemRetainAllocationHandle, handle, address));
    refer(physical_memory(*handle), +1);
    return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr start, size_t size, size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long flags) {
    TRY(DRIVER(cuMemMap, start, size, offset, handle, flags));
    remember_mapping((struct block){.space = MAPPING, .key = start, .size = size}, handle);
    return CUDA_SUCCESS;
}

/* One call may unmap several neighbouring mappings. It may wait for the GPU, so no lock is held. */
CUresult cuMemUnmap(CUdeviceptr start, size_t size) {
    struct block *taken = NULL, *mapping;
    for (uint64_t at = start; at < start + size && (mapping = take(MAPPING, at)); at += mapping->size) {
        mapping->next = taken;
        taken = mapping;
    }
    CUresult result = DRIVER(cuMemUnmap, start, size);
    while ((mapping = taken)) {
        taken = mapping->next;
        settle(mapping, result);
    }
    return result;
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
