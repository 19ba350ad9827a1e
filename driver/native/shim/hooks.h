/* Every entry point that the shim stands in front of, and how it reaches the driver's own. */
#pragma once
#include <stdbool.h>

#include "cuda_types.h"

/* ONE(symbol, the name and version that cuGetProcAddress knows it by, parameters).
 * TWO is the same for an entry point with a per-thread-stream twin, and adds the twin's suffix and version. */
#define HOOKS(ONE, TWO) LOOKUP_HOOKS(ONE) CALL_HOOKS(ONE, TWO)

#define LOOKUP_HOOKS(ONE)                                                                                     \
    ONE(cuGetProcAddress, cuGetProcAddress, 11030, (const char *, void **, int, cuuint64_t))                  \
    ONE(cuGetProcAddress_v2, cuGetProcAddress, 12000,                                                         \
        (const char *, void **, int, cuuint64_t, CUdriverProcAddressQueryResult *))

#define CALL_HOOKS(ONE, TWO)                                                                                  \
    /* slices.c */                                                                                            \
    ONE(cuInit, cuInit, 2000, (unsigned))                                                                     \
    /* contexts.c */                                                                                          \
    ONE(cuCtxCreate, cuCtxCreate, 2000, (CUcontext *, unsigned, CUdevice))                                    \
    ONE(cuCtxCreate_v2, cuCtxCreate, 3020, (CUcontext *, unsigned, CUdevice))                                 \
    ONE(cuCtxCreate_v3, cuCtxCreate, 11040, (CUcontext *, CUexecAffinityParam *, int, unsigned, CUdevice))    \
    ONE(cuCtxCreate_v4, cuCtxCreate, 12050, (CUcontext *, CUctxCreateParams *, unsigned, CUdevice))           \
    ONE(cuCtxDestroy, cuCtxDestroy, 2000, (CUcontext))                                                        \
    ONE(cuCtxDestroy_v2, cuCtxDestroy, 4000, (CUcontext))                                                     \
    ONE(cuCtxDetach, cuCtxDetach, 2000, (CUcontext))                                                          \
    ONE(cuDevicePrimaryCtxRetain, cuDevicePrimaryCtxRetain, 7000, (CUcontext *, CUdevice))                    \
    ONE(cuDevicePrimaryCtxRelease, cuDevicePrimaryCtxRelease, 7000, (CUdevice))                               \
    ONE(cuDevicePrimaryCtxRelease_v2, cuDevicePrimaryCtxRelease, 11000, (CUdevice))                           \
    ONE(cuDevicePrimaryCtxReset, cuDevicePrimaryCtxReset, 7000, (CUdevice))                                   \
    ONE(cuDevicePrimaryCtxReset_v2, cuDevicePrimaryCtxReset, 11000, (CUdevice))                               \
    ONE(cuGreenCtxCreate, cuGreenCtxCreate, 12040, (CUgreenCtx *, CUdevResourceDesc, CUdevice, unsigned))     \
    ONE(cuGreenCtxDestroy, cuGreenCtxDestroy, 12040, (CUgreenCtx))                                            \
    /* memory.c */                                                                                            \
    ONE(cuMemAlloc, cuMemAlloc, 2000, (CUdeviceptr_v1 *, unsigned))                                           \
    ONE(cuMemAlloc_v2, cuMemAlloc, 3020, (CUdeviceptr *, size_t))                                             \
    ONE(cuMemAllocPitch, cuMemAllocPitch, 2000, (CUdeviceptr_v1 *, unsigned *, unsigned, unsigned, unsigned)) \
    ONE(cuMemAllocPitch_v2, cuMemAllocPitch, 3020, (CUdeviceptr *, size_t *, size_t, size_t, unsigned))       \
    ONE(cuMemAllocManaged, cuMemAllocManaged, 6000, (CUdeviceptr *, size_t, unsigned))                        \
    ONE(cuMemFree_v2, cuMemFree, 3020, (CUdeviceptr))                                                         \
    TWO(cuMemFreeAsync, cuMemFreeAsync, 11020, _ptsz, 11020, (CUdeviceptr, CUstream))                         \
    ONE(cuArrayCreate, cuArrayCreate, 2000, (CUarray *, const CUDA_ARRAY_DESCRIPTOR_v1 *))                    \
    ONE(cuArrayCreate_v2, cuArrayCreate, 3020, (CUarray *, const CUDA_ARRAY_DESCRIPTOR *))                    \
    ONE(cuArray3DCreate, cuArray3DCreate, 2000, (CUarray *, const CUDA_ARRAY3D_DESCRIPTOR_v1 *))              \
    ONE(cuArray3DCreate_v2, cuArray3DCreate, 3020, (CUarray *, const CUDA_ARRAY3D_DESCRIPTOR *))              \
    ONE(cuArrayDestroy, cuArrayDestroy, 2000, (CUarray))                                                      \
    ONE(cuMipmappedArrayCreate, cuMipmappedArrayCreate, 5000,                                                 \
        (CUmipmappedArray *, const CUDA_ARRAY3D_DESCRIPTOR *, unsigned))                                      \
    ONE(cuMipmappedArrayDestroy, cuMipmappedArrayDestroy, 5000, (CUmipmappedArray))                           \
    /* virtual.c */                                                                                           \
    ONE(cuMemCreate, cuMemCreate, 10020,                                                                      \
        (CUmemGenericAllocationHandle *, size_t, const CUmemAllocationProp *, unsigned long long))            \
    ONE(cuMemRelease, cuMemRelease, 10020, (CUmemGenericAllocationHandle))                                    \
    ONE(cuMemExportToShareableHandle, cuMemExportToShareableHandle, 10020,                                    \
        (void *, CUmemGenericAllocationHandle, CUmemAllocationHandleType, unsigned long long))                \
    ONE(cuMemImportFromShareableHandle, cuMemImportFromShareableHandle, 10020,                                \
        (CUmemGenericAllocationHandle *, void *, CUmemAllocationHandleType))                                  \
    ONE(cuMulticastCreate, cuMulticastCreate, 12010,                                                          \
        (CUmemGenericAllocationHandle *, const CUmulticastObjectProp *))                                      \
    ONE(cuMemRetainAllocationHandle, cuMemRetainAllocationHandle, 11000,                                      \
        (CUmemGenericAllocationHandle *, void *))                                                             \
    ONE(cuMemMap, cuMemMap, 10020,                                                                            \
        (CUdeviceptr, size_t, size_t, CUmemGenericAllocationHandle, unsigned long long))                      \
    ONE(cuMemUnmap, cuMemUnmap, 10020, (CUdeviceptr, size_t))                                                 \
    TWO(cuMemMapArrayAsync, cuMemMapArrayAsync, 11010, _ptsz, 11010, (CUarrayMapInfo *, unsigned, CUstream))  \
    /* pools.c */                                                                                             \
    TWO(cuMemAllocAsync, cuMemAllocAsync, 11020, _ptsz, 11020, (CUdeviceptr *, size_t, CUstream))             \
    TWO(cuMemAllocFromPoolAsync, cuMemAllocFromPoolAsync, 11020, _ptsz, 11020,                                \
        (CUdeviceptr *, size_t, CUmemoryPool, CUstream))                                                      \
    ONE(cuMemPoolCreate, cuMemPoolCreate, 11020, (CUmemoryPool *, const CUmemPoolProps *))                    \
    ONE(cuMemPoolDestroy, cuMemPoolDestroy, 11020, (CUmemoryPool))                                            \
    ONE(cuMemPoolTrimTo, cuMemPoolTrimTo, 11020, (CUmemoryPool, size_t))                                      \
    ONE(cuDeviceGetMemPool, cuDeviceGetMemPool, 11020, (CUmemoryPool *, CUdevice))                            \
    ONE(cuDeviceGetDefaultMemPool, cuDeviceGetDefaultMemPool, 11020, (CUmemoryPool *, CUdevice))              \
    ONE(cuMemGetMemPool, cuMemGetMemPool, 13000, (CUmemoryPool *, CUmemLocation *, CUmemAllocationType))      \
    ONE(cuMemGetDefaultMemPool, cuMemGetDefaultMemPool, 13000,                                                \
        (CUmemoryPool *, CUmemLocation *, CUmemAllocationType))                                               \
    /* graphs.c */                                                                                            \
    ONE(cuGraphAddMemAllocNode, cuGraphAddMemAllocNode, 11040,                                                \
        (CUgraphNode *, CUgraph, const CUgraphNode *, size_t, CUDA_MEM_ALLOC_NODE_PARAMS *))                  \
    ONE(cuGraphAddNode, cuGraphAddNode, 12020,                                                                \
        (CUgraphNode *, CUgraph, const CUgraphNode *, size_t, CUgraphNodeParams *))                           \
    ONE(cuGraphAddNode_v2, cuGraphAddNode, 12030,                                                             \
        (CUgraphNode *, CUgraph, const CUgraphNode *, const CUgraphEdgeData *, size_t, CUgraphNodeParams *))  \
    ONE(cuGraphAddNode_v3, cuGraphAddNode, 13040,                                                             \
        (CUgraphNode *, CUgraph, const CUgraphNode *, const CUgraphEdgeData *, size_t, CUgraphNodeParams *))  \
    TWO(cuGraphUpload, cuGraphUpload, 11010, _ptsz, 11010, (CUgraphExec, CUstream))                           \
    TWO(cuGraphLaunch, cuGraphLaunch, 10000, _ptsz, 10000, (CUgraphExec, CUstream))                           \
    ONE(cuDeviceGraphMemTrim, cuDeviceGraphMemTrim, 11040, (CUdevice))                                        \
    ONE(cuGraphInstantiate, cuGraphInstantiate, 10000, (CUgraphExec *, CUgraph, CUgraphNode *, char *, size_t))\
    ONE(cuGraphInstantiate_v2, cuGraphInstantiate, 11000,                                                     \
        (CUgraphExec *, CUgraph, CUgraphNode *, char *, size_t))                                              \
    ONE(cuGraphInstantiateWithFlags, cuGraphInstantiateWithFlags, 11040,                                      \
        (CUgraphExec *, CUgraph, unsigned long long))                                                         \
    TWO(cuGraphInstantiateWithParams, cuGraphInstantiateWithParams, 12000, _ptsz, 12000,                      \
        (CUgraphExec *, CUgraph, CUDA_GRAPH_INSTANTIATE_PARAMS *))                                            \
    ONE(cuGraphExecDestroy, cuGraphExecDestroy, 10000, (CUgraphExec))                                         \
    /* modules.c */                                                                                           \
    ONE(cuModuleLoad, cuModuleLoad, 2000, (CUmodule *, const char *))                                         \
    ONE(cuModuleLoadData, cuModuleLoadData, 2000, (CUmodule *, const void *))                                 \
    ONE(cuModuleLoadDataEx, cuModuleLoadDataEx, 2010, (CUmodule *, const void *, unsigned, CUjit_option *, void **))\
    ONE(cuModuleLoadFatBinary, cuModuleLoadFatBinary, 2000, (CUmodule *, const void *))                       \
    ONE(cuModuleUnload, cuModuleUnload, 2000, (CUmodule))                                                     \
    ONE(cuModuleGetFunction, cuModuleGetFunction, 2000, (CUfunction *, CUmodule, const char *))               \
    ONE(cuFuncLoad, cuFuncLoad, 12040, (CUfunction))                                                          \
    ONE(cuLibraryLoadData, cuLibraryLoadData, 12000, (CUlibrary *, const void *, LIBRARY_OPTIONS))            \
    ONE(cuLibraryLoadFromFile, cuLibraryLoadFromFile, 12000, (CUlibrary *, const char *, LIBRARY_OPTIONS))    \
    ONE(cuLibraryUnload, cuLibraryUnload, 12000, (CUlibrary))                                                 \
    ONE(cuLibraryGetModule, cuLibraryGetModule, 12000, (CUmodule *, CUlibrary))                               \
    ONE(cuLibraryGetGlobal, cuLibraryGetGlobal, 12000, (CUdeviceptr *, size_t *, CUlibrary, const char *))    \
    ONE(cuKernelGetFunction, cuKernelGetFunction, 12000, (CUfunction *, CUkernel))                            \
    ONE(cuCtxSetLimit, cuCtxSetLimit, 3010, (CUlimit, size_t))                                                \
    /* obstacles.c */                                                                                         \
    ONE(cuIpcGetMemHandle, cuIpcGetMemHandle, 4010, (CUipcMemHandle *, CUdeviceptr))                          \
    ONE(cuIpcOpenMemHandle, cuIpcOpenMemHandle, 4010, (CUdeviceptr *, CUipcMemHandle, unsigned))              \
    ONE(cuIpcOpenMemHandle_v2, cuIpcOpenMemHandle, 11000, (CUdeviceptr *, CUipcMemHandle, unsigned))          \
    ONE(cuIpcCloseMemHandle, cuIpcCloseMemHandle, 4010, (CUdeviceptr))                                        \
    ONE(cuIpcGetEventHandle, cuIpcGetEventHandle, 4010, (CUipcEventHandle *, CUevent))                        \
    ONE(cuIpcOpenEventHandle, cuIpcOpenEventHandle, 4010, (CUevent *, CUipcEventHandle))                      \
    ONE(cuEventDestroy, cuEventDestroy, 2000, (CUevent))                                                      \
    ONE(cuEventDestroy_v2, cuEventDestroy, 4000, (CUevent))                                                   \
    ONE(cuMemGetHandleForAddressRange, cuMemGetHandleForAddressRange, 11070,                                  \
        (void *, CUdeviceptr, size_t, CUmemRangeHandleType, unsigned long long))                              \
    ONE(cuMemPoolExportToShareableHandle, cuMemPoolExportToShareableHandle, 11020,                            \
        (void *, CUmemoryPool, CUmemAllocationHandleType, unsigned long long))                                \
    ONE(cuMemPoolImportFromShareableHandle, cuMemPoolImportFromShareableHandle, 11020,                        \
        (CUmemoryPool *, void *, CUmemAllocationHandleType, unsigned long long))                              \
    ONE(cuMemPoolExportPointer, cuMemPoolExportPointer, 11020, (CUmemPoolPtrExportData *, CUdeviceptr))       \
    ONE(cuMemPoolImportPointer, cuMemPoolImportPointer, 11020,                                                \
        (CUdeviceptr *, CUmemoryPool, CUmemPoolPtrExportData *))                                              \
    ONE(cuImportExternalMemory, cuImportExternalMemory, 10000,                                                \
        (CUexternalMemory *, const CUDA_EXTERNAL_MEMORY_HANDLE_DESC *))                                       \
    ONE(cuExternalMemoryGetMappedBuffer, cuExternalMemoryGetMappedBuffer, 10000,                              \
        (CUdeviceptr *, CUexternalMemory, const CUDA_EXTERNAL_MEMORY_BUFFER_DESC *))                          \
    ONE(cuExternalMemoryGetMappedMipmappedArray, cuExternalMemoryGetMappedMipmappedArray, 10000,              \
        (CUmipmappedArray *, CUexternalMemory, const CUDA_EXTERNAL_MEMORY_MIPMAPPED_ARRAY_DESC *))            \
    ONE(cuDestroyExternalMemory, cuDestroyExternalMemory, 10000, (CUexternalMemory))                          \
    ONE(cuImportExternalSemaphore, cuImportExternalSemaphore, 10000,                                          \
        (CUexternalSemaphore *, const CUDA_EXTERNAL_SEMAPHORE_HANDLE_DESC *))                                 \
    ONE(cuDestroyExternalSemaphore, cuDestroyExternalSemaphore, 10000, (CUexternalSemaphore))                 \
    ONE(cuLogicalEndpointCreate, cuLogicalEndpointCreate, 13030, (cuuint32_t, const CUlogicalEndpointProp *)) \
    ONE(cuLogicalEndpointImport, cuLogicalEndpointImport, 13030,                                              \
        (cuuint32_t, const void *, CUlogicalEndpointIpcHandleType))                                           \
    ONE(cuLogicalEndpointDestroy, cuLogicalEndpointDestroy, 13030, (cuuint32_t))                              \
    ONE(cuLibraryGetManaged, cuLibraryGetManaged, 12000, (CUdeviceptr *, size_t *, CUlibrary, const char *))  \
    ONE(cuModuleGetGlobal_v2, cuModuleGetGlobal, 3020, (CUdeviceptr *, size_t *, CUmodule, const char *))     \
    /* report.c */                                                                                            \
    ONE(cuMemGetInfo, cuMemGetInfo, 2000, (unsigned *, unsigned *))                                           \
    ONE(cuMemGetInfo_v2, cuMemGetInfo, 3020, (size_t *, size_t *))                                            \
    ONE(cuDeviceTotalMem, cuDeviceTotalMem, 2000, (unsigned *, CUdevice))                                     \
    ONE(cuDeviceTotalMem_v2, cuDeviceTotalMem, 3020, (size_t *, CUdevice))                                    \
    /* launch.c */                                                                                            \
    TWO(cuLaunchKernel, cuLaunchKernel, 4000, _ptsz, 7000, (CUfunction, SHAPE, CUstream, void **, void **))   \
    TWO(cuLaunchKernelEx, cuLaunchKernelEx, 11060, _ptsz, 11060,                                              \
        (const CUlaunchConfig *, CUfunction, void **, void **))                                               \
    TWO(cuLaunchCooperativeKernel, cuLaunchCooperativeKernel, 9000, _ptsz, 9000,                              \
        (CUfunction, SHAPE, CUstream, void **))                                                               \
    ONE(cuLaunchCooperativeKernelMultiDevice, cuLaunchCooperativeKernelMultiDevice, 9000,                     \
        (CUDA_LAUNCH_PARAMS *, unsigned, unsigned))                                                           \
    ONE(cuLaunch, cuLaunch, 2000, (CUfunction))                                                               \
    ONE(cuLaunchGrid, cuLaunchGrid, 2000, (CUfunction, int, int))                                             \
    ONE(cuLaunchGridAsync, cuLaunchGridAsync, 2000, (CUfunction, int, int, CUstream))                         \
    /* streams.c */                                                                                           \
    TWO(cuStreamBeginCapture, cuStreamBeginCapture, 10000, _ptsz, 10000, (CUstream))                          \
    TWO(cuStreamBeginCapture_v2, cuStreamBeginCapture, 10010, _ptsz, 10010, (CUstream, CUstreamCaptureMode))  \
    TWO(cuStreamBeginCaptureToGraph, cuStreamBeginCaptureToGraph, 12030, _ptsz, 12030,                        \
        (CUstream, CUgraph, const CUgraphNode *, const CUgraphEdgeData *, size_t, CUstreamCaptureMode))       \
    TWO(cuStreamBeginRecaptureToGraph, cuStreamBeginRecaptureToGraph, 13030, _ptsz, 13030,                    \
        (CUstream, CUstreamCaptureMode, CUgraph, CUgraphRecaptureCallback, void *))                           \
    TWO(cuStreamEndCapture, cuStreamEndCapture, 10000, _ptsz, 10000, (CUstream, CUgraph *))                   \
    ONE(cuStreamDestroy, cuStreamDestroy, 2000, (CUstream))                                                   \
    ONE(cuStreamDestroy_v2, cuStreamDestroy, 4000, (CUstream))                                                \
    VALUE_WAIT_HOOKS(TWO, , 8000, 9000)                                                                       \
    VALUE_WAIT_HOOKS(TWO, _v2, 11070, 11070)                                                                  \
    TWO(cuStreamWaitEvent, cuStreamWaitEvent, 3020, _ptsz, 7000, (CUstream, CUevent, unsigned))               \
    TWO(cuStreamAddCallback, cuStreamAddCallback, 5000, _ptsz, 7000, (CUstream, CUstreamCallback, void *, unsigned))\
    TWO(cuLaunchHostFunc, cuLaunchHostFunc, 10000, _ptsz, 10000, (CUstream, CUhostFn, void *))                \
    TWO(cuLaunchHostFunc_v2, cuLaunchHostFunc, 13010, _ptsz, 13010, (CUstream, CUhostFn, void *, unsigned))   \
    TWO(cuWaitExternalSemaphoresAsync, cuWaitExternalSemaphoresAsync, 10000, _ptsz, 10000,                    \
        (const CUexternalSemaphore *, const CUDA_EXTERNAL_SEMAPHORE_WAIT_PARAMS *, unsigned, CUstream))       \
    ONE(cuCtxSynchronize, cuCtxSynchronize, 2000, (void))                                                     \
    ONE(cuCtxSynchronize_v2, cuCtxSynchronize, 13000, (CUcontext))                                            \
    TWO(cuStreamSynchronize, cuStreamSynchronize, 2000, _ptsz, 7000, (CUstream))                              \
    ONE(cuEventSynchronize, cuEventSynchronize, 2000, (CUevent))                                              \
    /* copies.c */                                                                                            \
    TWO(cuMemcpy, cuMemcpy, 4000, _ptds, 7000, (CUdeviceptr, CUdeviceptr, size_t))                            \
    TWO(cuMemcpyAsync, cuMemcpyAsync, 4000, _ptsz, 7000, (CUdeviceptr, CUdeviceptr, size_t, CUstream))        \
    TWO(cuMemcpyWithAttributesAsync, cuMemcpyWithAttributesAsync, 13020, _ptsz, 13020,                        \
        (CUdeviceptr, CUdeviceptr, size_t, CUmemcpyAttributes *, CUstream))                                   \
    TWO(cuMemcpy2D_v2, cuMemcpy2D, 3020, _ptds, 7000, (const CUDA_MEMCPY2D *))                                \
    TWO(cuMemcpy2DUnaligned_v2, cuMemcpy2DUnaligned, 3020, _ptds, 7000, (const CUDA_MEMCPY2D *))              \
    TWO(cuMemcpy2DAsync_v2, cuMemcpy2DAsync, 3020, _ptsz, 7000, (const CUDA_MEMCPY2D *, CUstream))            \
    TWO(cuMemcpy3D_v2, cuMemcpy3D, 3020, _ptds, 7000, (const CUDA_MEMCPY3D *))                                \
    TWO(cuMemcpy3DAsync_v2, cuMemcpy3DAsync, 3020, _ptsz, 7000, (const CUDA_MEMCPY3D *, CUstream))            \
    TWO(cuMemcpy3DWithAttributesAsync, cuMemcpy3DWithAttributesAsync, 13020, _ptsz, 13020,                    \
        (CUDA_MEMCPY3D_BATCH_OP *, unsigned long long, CUstream))                                             \
    TWO(cuMemcpyBatchAsync, cuMemcpyBatchAsync, 12080, _ptsz, 12080, (BATCH, size_t *, CUstream))             \
    TWO(cuMemcpyBatchAsync_v2, cuMemcpyBatchAsync, 13000, _ptsz, 13000, (BATCH, CUstream))                    \
    TWO(cuMemcpy3DBatchAsync, cuMemcpy3DBatchAsync, 12080, _ptsz, 12080,                                      \
        (size_t, CUDA_MEMCPY3D_BATCH_OP *, size_t *, unsigned long long, CUstream))                           \
    TWO(cuMemcpy3DBatchAsync_v2, cuMemcpy3DBatchAsync, 13000, _ptsz, 13000,                                   \
        (size_t, CUDA_MEMCPY3D_BATCH_OP *, unsigned long long, CUstream))                                     \
    TWO(cuMemcpyDtoA_v2, cuMemcpyDtoA, 3020, _ptds, 7000, (CUarray, size_t, CUdeviceptr, size_t))             \
    TWO(cuMemcpyAtoD_v2, cuMemcpyAtoD, 3020, _ptds, 7000, (CUdeviceptr, CUarray, size_t, size_t))             \
    TWO(cuMemcpyAtoA_v2, cuMemcpyAtoA, 3020, _ptds, 7000, (CUarray, size_t, CUarray, size_t, size_t))         \
    TWO(cuMemcpyDtoD_v2, cuMemcpyDtoD, 3020, _ptds, 7000, (CUdeviceptr, CUdeviceptr, size_t))                 \
    TWO(cuMemcpyDtoDAsync_v2, cuMemcpyDtoDAsync, 3020, _ptsz, 7000,                                           \
        (CUdeviceptr, CUdeviceptr, size_t, CUstream))                                                         \
    MEMSETS(TWO, 8, unsigned char)                                                                            \
    MEMSETS(TWO, 16, unsigned short)                                                                          \
    MEMSETS(TWO, 32, unsigned)                                                                                \
    TWO(cuMemcpyPeer, cuMemcpyPeer, 4000, _ptds, 7000, (CUdeviceptr, CUcontext, CUdeviceptr, CUcontext, size_t))\
    TWO(cuMemcpyPeerAsync, cuMemcpyPeerAsync, 4000, _ptsz, 7000,                                              \
        (CUdeviceptr, CUcontext, CUdeviceptr, CUcontext, size_t, CUstream))                                   \
    TWO(cuMemcpy3DPeer, cuMemcpy3DPeer, 4000, _ptds, 7000, (const CUDA_MEMCPY3D_PEER *))                      \
    TWO(cuMemcpy3DPeerAsync, cuMemcpy3DPeerAsync, 4000, _ptsz, 7000, (const CUDA_MEMCPY3D_PEER *, CUstream))  \
    TWO(cuMemPrefetchAsync, cuMemPrefetchAsync, 8000, _ptsz, 8000, (CUdeviceptr, size_t, CUdevice, CUstream)) \
    TWO(cuMemPrefetchAsync_v2, cuMemPrefetchAsync, 12020, _ptsz, 12020,                                       \
        (CUdeviceptr, size_t, CUmemLocation, unsigned, CUstream))                                             \
    TWO(cuMemcpyHtoA_v2, cuMemcpyHtoA, 3020, _ptds, 7000, (CUarray, size_t, const void *, size_t))            \
    TWO(cuMemcpyAtoH_v2, cuMemcpyAtoH, 3020, _ptds, 7000, (void *, CUarray, size_t, size_t))                  \
    TWO(cuMemcpyHtoAAsync_v2, cuMemcpyHtoAAsync, 3020, _ptsz, 7000, (CUarray, size_t, const void *, size_t, CUstream))\
    TWO(cuMemcpyAtoHAsync_v2, cuMemcpyAtoHAsync, 3020, _ptsz, 7000, (void *, CUarray, size_t, size_t, CUstream))\
    TWO(cuMemcpyHtoDAsync_v2, cuMemcpyHtoDAsync, 3020, _ptsz, 7000, (CUdeviceptr, const void *, size_t, CUstream))\
    TWO(cuMemcpyDtoHAsync_v2, cuMemcpyDtoHAsync, 3020, _ptsz, 7000, (void *, CUdeviceptr, size_t, CUstream))  \
    TWO(cuMemcpyHtoD_v2, cuMemcpyHtoD, 3020, _ptds, 7000, (CUdeviceptr, const void *, size_t))                \
    TWO(cuMemcpyDtoH_v2, cuMemcpyDtoH, 3020, _ptds, 7000, (void *, CUdeviceptr, size_t))

/* A launch's grid, its block and its shared memory. */
#define SHAPE unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned

/* A batch's destinations, sources, sizes and count; and its attributes, where each begins, and their count. */
#define BATCH CUdeviceptr *, CUdeviceptr *, size_t *, size_t, CUmemcpyAttributes *, size_t *, size_t

/* A library's options for the compiler, and those for the loader: for each, their names, values and count. */
#define LIBRARY_OPTIONS CUjit_option *, void **, unsigned, CUlibraryOption *, void **, unsigned

#define VALUE_WAIT_HOOKS(TWO, abi, version, wide_version)                                                     \
    TWO(cuStreamWaitValue32##abi, cuStreamWaitValue32, version, _ptsz, version,                               \
        (CUstream, CUdeviceptr, cuuint32_t, unsigned))                                                        \
    TWO(cuStreamWaitValue64##abi, cuStreamWaitValue64, wide_version, _ptsz, wide_version,                     \
        (CUstream, CUdeviceptr, cuuint64_t, unsigned))                                                        \
    TWO(cuStreamBatchMemOp##abi, cuStreamBatchMemOp, version, _ptsz, version,                                 \
        (CUstream, unsigned, CUstreamBatchMemOpParams *, unsigned))

#define MEMSETS(TWO, bits, type)                                                                              \
    TWO(cuMemsetD##bits##_v2, cuMemsetD##bits, 3020, _ptds, 7000, (CUdeviceptr, type, size_t))                \
    TWO(cuMemsetD##bits##Async, cuMemsetD##bits##Async, 3020, _ptsz, 7000,                                    \
        (CUdeviceptr, type, size_t, CUstream))                                                                \
    TWO(cuMemsetD2D##bits##_v2, cuMemsetD2D##bits, 3020, _ptds, 7000,                                         \
        (CUdeviceptr, size_t, type, size_t, size_t))                                                          \
    TWO(cuMemsetD2D##bits##Async, cuMemsetD2D##bits##Async, 3020, _ptsz, 7000,                                \
        (CUdeviceptr, size_t, type, size_t, size_t, CUstream))

#define DECLARE_LOOKUP(symbol, name, version, parameters) EXPORT CUresult symbol parameters;
LOOKUP_HOOKS(DECLARE_LOOKUP)

/* The symbol itself is a stub in entry.S, which leads to the hook and hides it. */
#define DECLARE_ONE(symbol, name, version, parameters) EXPORT CUresult symbol parameters __asm__("hook_" #symbol);
#define DECLARE_TWO(symbol, name, version, suffix, twin_version, parameters)                                  \
    DECLARE_ONE(symbol, name, version, parameters)                                                            \
    DECLARE_ONE(symbol##suffix, name, twin_version, parameters)
CALL_HOOKS(DECLARE_ONE, DECLARE_TWO)
EXPORT nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t, nvmlMemory_t *);
EXPORT nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t, nvmlMemory_v2_t *);

/* The driver's own function of this name, or NULL if it has none or is not loaded. */
void *driver_symbol(const char *symbol);

/* A plugin may have a stand-in for each symbol that loads the driver at its first call. Ours have displaced those. */
bool load_driver(void);

#define REAL(symbol)                                                                                          \
    ({                                                                                                        \
        static void *_Atomic known;                                                                           \
        void *address = known;                                                                                \
        (__typeof__(&symbol))(address ? address : (known = driver_symbol(#symbol)));                          \
    })

/* Calls the driver's own function. Our hooks can be reached with no driver behind them. */
#define DRIVER(symbol, ...)                                                                                   \
    ({                                                                                                        \
        __typeof__(&symbol) real = REAL(symbol);                                                              \
        real ? real(__VA_ARGS__) : CUDA_ERROR_NOT_INITIALIZED;                                                \
    })

/* Returns from the enclosing function unless the call succeeds. */
#define TRY(call)                                                                                             \
    do {                                                                                                      \
        CUresult failure = (call);                                                                            \
        if (failure != CUDA_SUCCESS) return failure;                                                          \
    } while (0)

/* In a per-thread twin, the null stream is the calling thread's own. */
static inline CUstream per_thread(CUstream stream) { return stream ? stream : CU_STREAM_PER_THREAD; }
static inline CUstream legacy(CUstream stream) { return stream ? stream : CU_STREAM_LEGACY; }
