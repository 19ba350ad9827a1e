/* What the process has that the driver cannot checkpoint. The attempt may lose the process's state, so each is noted in
 * the call that makes it, and forgotten only when the driver has released it. */
#include <stdatomic.h>

#include "shim.h"

#define KINDS 3

static _Atomic int counts[KINDS];

void obstacles_after_fork(void) {
    for (int kind = 0; kind < KINDS; kind++) counts[kind] = 0;
}

unsigned obstacles(void) {
    unsigned bits = 0;
    for (int kind = 0; kind < KINDS; kind++) bits |= (counts[kind] > 0) << kind;
    return bits;
}

void count_obstacles(unsigned bits, int change) {
    for (int kind = 0; kind < KINDS; kind++)
        if (bits >> kind & 1 && atomic_fetch_add(&counts[kind], change) == (change < 0)) show_obstacles();
}

void add_to_context(uint64_t handle, unsigned bits, bool opened) {
    struct context *context;
    const void *owner = context_of(NULL, &context) == CUDA_SUCCESS ? context->parent ?: context : NULL;
    remember_obstacle((struct block){.space = OBSTACLE, .key = handle, .owner = owner, .obstacles = bits}, opened);
}

void add_to_process(uint64_t handle, unsigned bits) {
    remember_obstacle((struct block){.space = OBSTACLE, .key = handle, .obstacles = bits}, false);
}

/* Any address in an allocation exports all of it. The call is made in whatever context is current, so the allocation
 * may outlive that one. */
static CUresult export_memory(CUresult result, CUdeviceptr pointer) {
    TRY(result);
    CUcontext handle = NULL;
    CUdeviceptr start = 0;
    CUpointer_attribute wanted[] = {CU_POINTER_ATTRIBUTE_CONTEXT, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR};
    DRIVER(cuPointerGetAttributes, 2, wanted, (void *[]){&handle, &start}, pointer);
    struct context *context = known_context(handle);
    remember_obstacle((struct block){.space = OBSTACLE, .key = start ?: pointer, .obstacles = HAS_SHARED_HANDLES,
                                     .owner = context ? context->parent ?: context : NULL}, false);
    return CUDA_SUCCESS;
}

#define OPENS(call, handle)                                                                                   \
    TRY(call);                                                                                                \
    add_to_context((uint64_t)(handle), HAS_SHARED_HANDLES, true);                                             \
    return CUDA_SUCCESS

#define SHARES(call, handle)                                                                                  \
    TRY(call);                                                                                                \
    add_to_process((uint64_t)(handle), HAS_SHARED_HANDLES);                                                   \
    return CUDA_SUCCESS

CUresult cuIpcGetMemHandle(CUipcMemHandle *shared, CUdeviceptr pointer) {
    return export_memory(DRIVER(cuIpcGetMemHandle, shared, pointer), pointer);
}

CUresult cuIpcOpenMemHandle(CUdeviceptr *opened, CUipcMemHandle shared, unsigned flags) {
    OPENS(DRIVER(cuIpcOpenMemHandle, opened, shared, flags), *opened);
}

CUresult cuIpcOpenMemHandle_v2(CUdeviceptr *opened, CUipcMemHandle shared, unsigned flags) {
    OPENS(DRIVER(cuIpcOpenMemHandle_v2, opened, shared, flags), *opened);
}

CUresult cuIpcCloseMemHandle(CUdeviceptr pointer) { return RELEASE(pointer, DRIVER(cuIpcCloseMemHandle, pointer)); }

CUresult cuIpcGetEventHandle(CUipcEventHandle *shared, CUevent event) {
    SHARES(DRIVER(cuIpcGetEventHandle, shared, event), event);
}

CUresult cuIpcOpenEventHandle(CUevent *opened, CUipcEventHandle shared) {
    OPENS(DRIVER(cuIpcOpenEventHandle, opened, shared), *opened);
}

CUresult cuEventDestroy(CUevent event) { return RELEASE(event, DRIVER(cuEventDestroy, event)); }
CUresult cuEventDestroy_v2(CUevent event) { return RELEASE(event, DRIVER(cuEventDestroy_v2, event)); }

/* A dma-buf, as for a network card. */
CUresult cuMemGetHandleForAddressRange(void *shared, CUdeviceptr start, size_t size, CUmemRangeHandleType type,
                                       unsigned long long flags) {
    CUresult result = DRIVER(cuMemGetHandleForAddressRange, shared, start, size, type, flags);
    return result == CUDA_SUCCESS && share_mapped(start, size) ? result : export_memory(result, start);
}

CUresult cuMemPoolExportToShareableHandle(void *shared, CUmemoryPool pool, CUmemAllocationHandleType type,
                                          unsigned long long flags) {
    SHARES(DRIVER(cuMemPoolExportToShareableHandle, shared, pool, type, flags), pool);
}

CUresult cuMemPoolImportFromShareableHandle(CUmemoryPool *opened, void *shared, CUmemAllocationHandleType type,
                                            unsigned long long flags) {
    SHARES(DRIVER(cuMemPoolImportFromShareableHandle, opened, shared, type, flags), *opened);
}

CUresult cuMemPoolExportPointer(CUmemPoolPtrExportData *shared, CUdeviceptr pointer) {
    return export_memory(DRIVER(cuMemPoolExportPointer, shared, pointer), pointer);
}

CUresult cuMemPoolImportPointer(CUdeviceptr *opened, CUmemoryPool pool, CUmemPoolPtrExportData *shared) {
    SHARES(DRIVER(cuMemPoolImportPointer, opened, pool, shared), *opened);
}

CUresult cuImportExternalMemory(CUexternalMemory *opened, const CUDA_EXTERNAL_MEMORY_HANDLE_DESC *shared) {
    OPENS(DRIVER(cuImportExternalMemory, opened, shared), *opened);
}

/* What has been mapped from external memory outlives it. */
CUresult cuExternalMemoryGetMappedBuffer(CUdeviceptr *mapped, CUexternalMemory memory,
                                         const CUDA_EXTERNAL_MEMORY_BUFFER_DESC *part) {
    OPENS(DRIVER(cuExternalMemoryGetMappedBuffer, mapped, memory, part), *mapped);
}

CUresult cuExternalMemoryGetMappedMipmappedArray(CUmipmappedArray *mapped, CUexternalMemory memory,
                                                 const CUDA_EXTERNAL_MEMORY_MIPMAPPED_ARRAY_DESC *part) {
    OPENS(DRIVER(cuExternalMemoryGetMappedMipmappedArray, mapped, memory, part), *mapped);
}

CUresult cuDestroyExternalMemory(CUexternalMemory memory) { return RELEASE(memory, DRIVER(cuDestroyExternalMemory, memory)); }

CUresult cuImportExternalSemaphore(CUexternalSemaphore *opened, const CUDA_EXTERNAL_SEMAPHORE_HANDLE_DESC *shared) {
    OPENS(DRIVER(cuImportExternalSemaphore, opened, shared), *opened);
}

CUresult cuDestroyExternalSemaphore(CUexternalSemaphore semaphore) {
    return RELEASE(semaphore, DRIVER(cuDestroyExternalSemaphore, semaphore));
}

/* An endpoint of the NVLink fabric. Its number is too small to be another thing's handle. */
CUresult cuLogicalEndpointCreate(cuuint32_t number, const CUlogicalEndpointProp *properties) {
    SHARES(DRIVER(cuLogicalEndpointCreate, number, properties), number);
}

CUresult cuLogicalEndpointImport(cuuint32_t number, const void *shared, CUlogicalEndpointIpcHandleType type) {
    SHARES(DRIVER(cuLogicalEndpointImport, number, shared, type), number);
}

CUresult cuLogicalEndpointDestroy(cuuint32_t number) { return RELEASE(number, DRIVER(cuLogicalEndpointDestroy, number)); }

/* The runtime asks for the address of each __managed__ variable when it loads the code, in one of these two ways. */
CUresult cuLibraryGetManaged(CUdeviceptr *found, size_t *size, CUlibrary library, const char *name) {
    TRY(DRIVER(cuLibraryGetManaged, found, size, library, name));
    add_to_process((uint64_t)library, HAS_MANAGED_MEMORY);
    return CUDA_SUCCESS;
}

CUresult cuModuleGetGlobal_v2(CUdeviceptr *found, size_t *size, CUmodule module, const char *name) {
    TRY(DRIVER(cuModuleGetGlobal_v2, found, size, module, name));
    unsigned managed = 0;
    if (found)
        DRIVER(cuPointerGetAttributes, 1, &(CUpointer_attribute){CU_POINTER_ATTRIBUTE_IS_MANAGED}, &(void *){&managed}, *found);
    if (managed) add_to_context((uint64_t)module, HAS_MANAGED_MEMORY, false);
    return CUDA_SUCCESS;
}
