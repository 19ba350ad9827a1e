/* The few driver types that the shim touches, with only the fields it reads named.
 *
 * The tests build the shim a second time against NVIDIA's own header, and require the same machine code. */
#pragma once
#include <stddef.h>
#include <stdint.h>

#ifdef AGAINST_NVIDIA_HEADER
#define __CUDA_API_VERSION_INTERNAL
#define CUDA_ENABLE_DEPRECATED
#pragma GCC visibility push(default)
#include <cuda.h>
#pragma GCC visibility pop
#else

typedef enum {
    CUDA_SUCCESS = 0,
    CUDA_ERROR_OUT_OF_MEMORY = 2,
    CUDA_ERROR_NOT_INITIALIZED = 3,
    CUDA_ERROR_DEINITIALIZED = 4,
    CUDA_ERROR_DEVICE_UNAVAILABLE = 46,
    CUDA_ERROR_NOT_READY = 600,
    CUDA_ERROR_NOT_SUPPORTED = 801,
} CUresult;

typedef int CUdevice;
typedef uint32_t cuuint32_t;
typedef uint64_t cuuint64_t;
typedef unsigned CUdeviceptr_v1;
typedef unsigned long long CUdeviceptr, CUmemGenericAllocationHandle;

#define HANDLE(name) typedef struct name##_handle *name
HANDLE(CUarray);
HANDLE(CUcontext);
HANDLE(CUdevResourceDesc);
HANDLE(CUevent);
HANDLE(CUexternalMemory);
HANDLE(CUexternalSemaphore);
HANDLE(CUfunction);
HANDLE(CUkernel);
HANDLE(CUlibrary);
HANDLE(CUmodule);
HANDLE(CUgraph);
HANDLE(CUgraphExec);
HANDLE(CUgraphNode);
HANDLE(CUgreenCtx);
HANDLE(CUmemoryPool);
HANDLE(CUmipmappedArray);
HANDLE(CUstream);

#define UNREAD(name) typedef struct name name
UNREAD(CUDA_ARRAY3D_DESCRIPTOR_v1);
UNREAD(CUDA_ARRAY_DESCRIPTOR_v1);
UNREAD(CUctxCreateParams);
UNREAD(CUdriverProcAddressQueryResult);
UNREAD(CUexecAffinityParam);
UNREAD(CUgraphEdgeData);
UNREAD(CUmemcpyAttributes);
UNREAD(CUDA_EXTERNAL_MEMORY_BUFFER_DESC);
UNREAD(CUDA_EXTERNAL_MEMORY_HANDLE_DESC);
UNREAD(CUDA_EXTERNAL_MEMORY_MIPMAPPED_ARRAY_DESC);
UNREAD(CUDA_EXTERNAL_SEMAPHORE_HANDLE_DESC);
UNREAD(CUDA_EXTERNAL_SEMAPHORE_WAIT_PARAMS);
UNREAD(CUDA_GRAPH_INSTANTIATE_PARAMS);
UNREAD(CUDA_MEMCPY3D_PEER);
UNREAD(CUjit_option);
UNREAD(CUlibraryOption);
UNREAD(CUlogicalEndpointProp);
UNREAD(CUmemPoolPtrExportData);
UNREAD(CUmulticastObjectProp);
UNREAD(CUstreamBatchMemOpParams);

typedef void (*CUgraphRecaptureCallback)(void), (*CUhostFn)(void), (*CUstreamCallback)(void);

#define CU_STREAM_LEGACY ((CUstream)1)
#define CU_STREAM_PER_THREAD ((CUstream)2)
#define CUDA_ARRAY3D_LAYERED 0x01
#define CUDA_ARRAY3D_CUBEMAP 0x04
#define CUDA_ARRAY3D_SPARSE 0x40
#define CUDA_ARRAY3D_DEFERRED_MAPPING 0x80

enum { CU_EVENT_DISABLE_TIMING = 2 };
enum { CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM = 2 };
typedef enum { CU_STREAM_CAPTURE_STATUS_NONE = 0 } CUstreamCaptureStatus;
typedef enum { CU_STREAM_CAPTURE_MODE_RELAXED = 2 } CUstreamCaptureMode;
typedef enum { CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT = 2 } CUgraphMem_attribute;
typedef enum { CU_GRAPH_NODE_TYPE_GRAPH = 4, CU_GRAPH_NODE_TYPE_MEM_ALLOC = 10 } CUgraphNodeType;
typedef enum { CU_LIMIT_STACK_SIZE = 0, CU_LIMIT_PRINTF_FIFO_SIZE = 1, CU_LIMIT_MALLOC_HEAP_SIZE = 2 } CUlimit;
typedef enum { CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES = 3 } CUfunction_attribute;
typedef enum {
    CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT = 16,
    CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR = 39,
} CUdevice_attribute;
typedef enum { CU_MEM_HANDLE_TYPE_NONE = 0 } CUmemAllocationHandleType;
typedef enum { CU_MEM_ALLOCATION_TYPE_MANAGED = 2 } CUmemAllocationType;
typedef enum { CU_MEM_OPERATION_TYPE_MAP = 1 } CUmemOperationType;
typedef enum { CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT = 5, CU_MEMPOOL_ATTR_USED_MEM_CURRENT = 7 } CUmemPool_attribute;
typedef enum { CU_MEM_LOCATION_TYPE_DEVICE = 1 } CUmemLocationType;
typedef enum { CU_MEMORYTYPE_HOST = 1, CU_MEMORYTYPE_DEVICE = 2, CU_MEMORYTYPE_UNIFIED = 4 } CUmemorytype;
typedef enum { CU_MEMCPY_OPERAND_TYPE_POINTER = 1 } CUmemcpy3DOperandType;
typedef enum { CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD = 1 } CUmemRangeHandleType;
typedef enum { CU_LOGICAL_ENDPOINT_IPC_HANDLE_TYPE_NONE = 0 } CUlogicalEndpointIpcHandleType;
typedef enum {
    CU_POINTER_ATTRIBUTE_CONTEXT = 1,
    CU_POINTER_ATTRIBUTE_MEMORY_TYPE = 2,
    CU_POINTER_ATTRIBUTE_IS_MANAGED = 8,
    CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL = 9,
    CU_POINTER_ATTRIBUTE_RANGE_START_ADDR = 11,
} CUpointer_attribute;

typedef struct {
    char reserved[64];
} CUipcMemHandle, CUipcEventHandle;

typedef struct {
    char bytes[16];
} CUuuid;

typedef struct {
    size_t Width, Height;
    unsigned Format, NumChannels;
} CUDA_ARRAY_DESCRIPTOR;

typedef struct {
    size_t Width, Height, Depth;
    unsigned Format, NumChannels, Flags;
} CUDA_ARRAY3D_DESCRIPTOR;

typedef struct {
    CUmemLocationType type;
    int id;
} CUmemLocation;

typedef struct {
    unsigned unread[2];
    CUmemLocation location;
} CUmemAllocationProp;

typedef struct {
    CUmemAllocationType allocType;
    unsigned unread;
    CUmemLocation location;
    uint64_t rest[9];
} CUmemPoolProps;

typedef struct {
    CUmemPoolProps poolProps;
    uint64_t unread[2];
    size_t bytesize;
} CUDA_MEM_ALLOC_NODE_PARAMS;

typedef struct {
    CUgraphNodeType type;
    int unread[3];
    CUDA_MEM_ALLOC_NODE_PARAMS alloc;
} CUgraphNodeParams;

typedef struct {
    unsigned unread;
    union {
        CUarray array;
    } resource;
    uint64_t region[5];
    CUmemOperationType memOperationType;
    union {
        CUmemGenericAllocationHandle memHandle;
    } memHandle;
    uint64_t rest[3];
} CUarrayMapInfo;

typedef struct {
    unsigned gridDimX, gridDimY, gridDimZ, unread[4];
    CUstream hStream;
} CUlaunchConfig;

/* One end of a copy, with so many words before its memory type and after its device pointer. */
#define END(side, before, after)                                                                              \
    uint64_t side##_before[before];                                                                           \
    CUmemorytype side##MemoryType;                                                                            \
    const void *side##Host;                                                                                   \
    CUdeviceptr side##Device;                                                                                 \
    uint64_t side##_after[after]

typedef struct {
    END(src, 2, 2);
    END(dst, 2, 2);
    size_t WidthInBytes, Height;
} CUDA_MEMCPY2D;

typedef struct {
    END(src, 4, 4);
    END(dst, 4, 4);
    size_t WidthInBytes, Height, Depth;
} CUDA_MEMCPY3D;

typedef struct {
    CUmemcpy3DOperandType type;
    union {
        struct {
            CUdeviceptr ptr;
            uint64_t unread[3];
        } ptr;
    } op;
} CUmemcpy3DOperand;

typedef struct {
    CUmemcpy3DOperand src, dst;
    struct {
        size_t width, height, depth;
    } extent;
} CUDA_MEMCPY3D_BATCH_OP;

typedef struct {
    CUfunction function;
    unsigned unread[7];
    CUstream hStream;
    void *rest;
} CUDA_LAUNCH_PARAMS;

/* Called, and not hooked. */
CUresult cuCtxFromGreenCtx(CUcontext *, CUgreenCtx);
CUresult cuCtxGetCurrent(CUcontext *);
CUresult cuCtxGetDevice(CUdevice *);
CUresult cuCtxGetLimit(size_t *, CUlimit);
CUresult cuCtxPopCurrent_v2(CUcontext *);
CUresult cuCtxPushCurrent_v2(CUcontext);
CUresult cuDeviceGetAttribute(int *, CUdevice_attribute, CUdevice);
CUresult cuDeviceGetCount(int *);
CUresult cuDeviceGetGraphMemAttribute(CUdevice, CUgraphMem_attribute, void *);
CUresult cuDeviceGetUuid(CUuuid *, CUdevice);
CUresult cuDeviceGetUuid_v2(CUuuid *, CUdevice);
CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned *, int *);
CUresult cuEventCreate(CUevent *, unsigned);
CUresult cuEventElapsedTime(float *, CUevent, CUevent);
CUresult cuEventQuery(CUevent);
CUresult cuEventRecord(CUevent, CUstream);
CUresult cuFuncGetAttribute(int *, CUfunction_attribute, CUfunction);
CUresult cuFuncGetName(const char **, CUfunction);
CUresult cuGraphGetNodes(CUgraph, CUgraphNode *, size_t *);
CUresult cuGraphNodeGetType(CUgraphNode, CUgraphNodeType *);
CUresult cuKernelGetName(const char **, CUkernel);
CUresult cuMemPoolGetAttribute(CUmemoryPool, CUmemPool_attribute, void *);
CUresult cuPointerGetAttributes(unsigned, CUpointer_attribute *, void **, CUdeviceptr);
CUresult cuStreamGetCtx(CUstream, CUcontext *);
CUresult cuStreamIsCapturing(CUstream, CUstreamCaptureStatus *);
CUresult cuStreamQuery(CUstream);
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *);
#endif

/* Part of a device. Newer than the oldest header we test against; its first byte is the device. */
#define LOCATION_IN_DEVICE 6

typedef enum { NVML_SUCCESS = 0, NVML_ERROR_UNINITIALIZED = 1, NVML_ERROR_UNKNOWN = 999 } nvmlReturn_t;
typedef struct nvml_device *nvmlDevice_t;

typedef struct {
    unsigned long long total, free, used;
} nvmlMemory_t;

typedef struct {
    unsigned version;
    unsigned long long total, reserved, free, used;
} nvmlMemory_v2_t;

nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t, char *, unsigned);
