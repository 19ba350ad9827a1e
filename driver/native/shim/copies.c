/* Fills and copies. Within a GPU they take its processors' time, as kernels do, and need the same token.
 *
 * Those to and from the host or a peer run on the copy engines, beside other tenants' kernels. They are neither held
 * nor charged, and nor is the time that later kernels spend waiting for them. */
#include "shim.h"

/* `size` is 0 for a copy that leaves the device. Work of about one size takes about one time. */
#define GATED_IF(stream, size, call)                                                                          \
    size_t inside = gpus ? size : 0;                                                                          \
    return inside ? GATED(stream, ((struct job){NULL, inside, false}), call) : WAIT(stream, call)

#define ANYWHERE(symbol, suffix, stream, size, parameters, arguments)                                         \
    CUresult symbol parameters { GATED_IF(legacy(stream), size, DRIVER(symbol, ARGUMENTS arguments)); }       \
    CUresult symbol##suffix parameters { GATED_IF(per_thread(stream), size, DRIVER(symbol##suffix, ARGUMENTS arguments)); }

#define FILLS(bits, type)                                                                                     \
    ANYWHERE(cuMemsetD##bits##_v2, _ptds, NULL, count, (CUdeviceptr to, type value, size_t count),            \
             (to, value, count))                                                                              \
    ANYWHERE(cuMemsetD##bits##Async, _ptsz, stream, count,                                                    \
             (CUdeviceptr to, type value, size_t count, CUstream stream), (to, value, count, stream))         \
    ANYWHERE(cuMemsetD2D##bits##_v2, _ptds, NULL, width * height,                                             \
             (CUdeviceptr to, size_t pitch, type value, size_t width, size_t height),                         \
             (to, pitch, value, width, height))                                                               \
    ANYWHERE(cuMemsetD2D##bits##Async, _ptsz, stream, width * height,                                         \
             (CUdeviceptr to, size_t pitch, type value, size_t width, size_t height, CUstream stream),        \
             (to, pitch, value, width, height, stream))

FILLS(8, unsigned char)
FILLS(16, unsigned short)
FILLS(32, unsigned)

ANYWHERE(cuMemcpyDtoA_v2, _ptds, NULL, size, (CUarray to, size_t at, CUdeviceptr from, size_t size),
         (to, at, from, size))
ANYWHERE(cuMemcpyAtoD_v2, _ptds, NULL, size, (CUdeviceptr to, CUarray from, size_t at, size_t size),
         (to, from, at, size))
ANYWHERE(cuMemcpyAtoA_v2, _ptds, NULL, size, (CUarray to, size_t to_at, CUarray from, size_t from_at, size_t size),
         (to, to_at, from, from_at, size))

#define HOST_COPY(stream, call) (before_host_copy(stream), call)

TWINS(HOST_COPY, cuMemcpyHtoD_v2, _ptds, NULL, (CUdeviceptr to, const void *from, size_t size), (to, from, size))
TWINS(HOST_COPY, cuMemcpyDtoH_v2, _ptds, NULL, (void *to, CUdeviceptr from, size_t size), (to, from, size))
TWINS(HOST_COPY, cuMemcpyHtoA_v2, _ptds, NULL, (CUarray to, size_t at, const void *from, size_t size), (to, at, from, size))
TWINS(HOST_COPY, cuMemcpyAtoH_v2, _ptds, NULL, (void *to, CUarray from, size_t at, size_t size), (to, from, at, size))
TWINS(WAIT, cuMemcpyHtoDAsync_v2, _ptsz, stream, (CUdeviceptr to, const void *from, size_t size, CUstream stream),
      (to, from, size, stream))
TWINS(WAIT, cuMemcpyDtoHAsync_v2, _ptsz, stream, (void *to, CUdeviceptr from, size_t size, CUstream stream),
      (to, from, size, stream))
TWINS(WAIT, cuMemcpyHtoAAsync_v2, _ptsz, stream, (CUarray to, size_t at, const void *from, size_t size, CUstream stream),
      (to, at, from, size, stream))
TWINS(WAIT, cuMemcpyAtoHAsync_v2, _ptsz, stream, (void *to, CUarray from, size_t at, size_t size, CUstream stream),
      (to, from, at, size, stream))
TWINS(WAIT, cuMemcpy3DPeer, _ptds, NULL, (const CUDA_MEMCPY3D_PEER *copy), (copy))
TWINS(WAIT, cuMemcpy3DPeerAsync, _ptsz, stream, (const CUDA_MEMCPY3D_PEER *copy, CUstream stream), (copy, stream))
TWINS(WAIT, cuMemPrefetchAsync, _ptsz, stream, (CUdeviceptr start, size_t size, CUdevice to, CUstream stream),
      (start, size, to, stream))
TWINS(WAIT, cuMemPrefetchAsync_v2, _ptsz, stream,
      (CUdeviceptr start, size_t size, CUmemLocation to, unsigned flags, CUstream stream), (start, size, to, flags, stream))

/* The other calls leave the direction to their arguments. Each function below gives the size of a copy that stays
 * on one device, and 0 for any other. */

enum { ON_HOST = -1, IN_ARRAY = -2 /* On a device, but the driver will not say which. */ };

static int device_of(CUdeviceptr pointer) {
    unsigned type = 0;
    int ordinal = 0;
    CUpointer_attribute wanted[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
    DRIVER(cuPointerGetAttributes, 2, wanted, (void *[]){&type, &ordinal}, pointer);
    return type == CU_MEMORYTYPE_DEVICE ? ordinal : ON_HOST;
}

static bool stays(int to, int from) {
    return to != ON_HOST && from != ON_HOST && (to == from || to == IN_ARRAY || from == IN_ARRAY);
}

static size_t linear(CUdeviceptr to, CUdeviceptr from, size_t size) {
    return stays(device_of(to), device_of(from)) ? size : 0;
}

static int end_of(CUmemorytype type, CUdeviceptr pointer) {
    if (type == CU_MEMORYTYPE_HOST) return ON_HOST;
    return type == CU_MEMORYTYPE_DEVICE || type == CU_MEMORYTYPE_UNIFIED ? device_of(pointer) : IN_ARRAY;
}

#define STAYS(copy) stays(end_of(copy->dstMemoryType, copy->dstDevice), end_of(copy->srcMemoryType, copy->srcDevice))

static size_t flat(const CUDA_MEMCPY2D *copy) { return copy && STAYS(copy) ? copy->WidthInBytes * copy->Height : 0; }

static size_t solid(const CUDA_MEMCPY3D *copy) {
    return copy && STAYS(copy) ? copy->WidthInBytes * copy->Height * copy->Depth : 0;
}

/* A batch is judged by its first copy: it may hold thousands, and asking about each would cost more than it saves. */
static size_t linear_batch(const CUdeviceptr *to, const CUdeviceptr *from, const size_t *sizes, size_t count) {
    return count && to && from && sizes ? count * linear(*to, *from, *sizes) : 0;
}

static int device_of_operand(const CUmemcpy3DOperand *operand) {
    return operand->type == CU_MEMCPY_OPERAND_TYPE_POINTER ? device_of(operand->op.ptr.ptr) : IN_ARRAY;
}

static size_t solid_batch(const CUDA_MEMCPY3D_BATCH_OP *first, size_t count) {
    if (!count || !first || !stays(device_of_operand(&first->dst), device_of_operand(&first->src))) return 0;
    return count * first->extent.width * first->extent.height * first->extent.depth;
}

#define PEERS CUdeviceptr to, CUcontext to_context, CUdeviceptr from, CUcontext from_context, size_t size

ANYWHERE(cuMemcpyPeer, _ptds, NULL, linear(to, from, size), (PEERS), (to, to_context, from, from_context, size))
ANYWHERE(cuMemcpyPeerAsync, _ptsz, stream, linear(to, from, size), (PEERS, CUstream stream),
         (to, to_context, from, from_context, size, stream))
ANYWHERE(cuMemcpyDtoD_v2, _ptds, NULL, linear(to, from, size), (CUdeviceptr to, CUdeviceptr from, size_t size),
         (to, from, size))
ANYWHERE(cuMemcpyDtoDAsync_v2, _ptsz, stream, linear(to, from, size),
         (CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream), (to, from, size, stream))
ANYWHERE(cuMemcpy, _ptds, NULL, linear(to, from, size), (CUdeviceptr to, CUdeviceptr from, size_t size), (to, from, size))
ANYWHERE(cuMemcpyAsync, _ptsz, stream, linear(to, from, size),
         (CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream), (to, from, size, stream))
ANYWHERE(cuMemcpyWithAttributesAsync, _ptsz, stream, linear(to, from, size),
         (CUdeviceptr to, CUdeviceptr from, size_t size, CUmemcpyAttributes *hints, CUstream stream),
         (to, from, size, hints, stream))

ANYWHERE(cuMemcpy2D_v2, _ptds, NULL, flat(copy), (const CUDA_MEMCPY2D *copy), (copy))
ANYWHERE(cuMemcpy2DUnaligned_v2, _ptds, NULL, flat(copy), (const CUDA_MEMCPY2D *copy), (copy))
ANYWHERE(cuMemcpy2DAsync_v2, _ptsz, stream, flat(copy), (const CUDA_MEMCPY2D *copy, CUstream stream), (copy, stream))
ANYWHERE(cuMemcpy3D_v2, _ptds, NULL, solid(copy), (const CUDA_MEMCPY3D *copy), (copy))
ANYWHERE(cuMemcpy3DAsync_v2, _ptsz, stream, solid(copy), (const CUDA_MEMCPY3D *copy, CUstream stream), (copy, stream))
ANYWHERE(cuMemcpy3DWithAttributesAsync, _ptsz, stream, solid_batch(copy, 1),
         (CUDA_MEMCPY3D_BATCH_OP * copy, unsigned long long flags, CUstream stream), (copy, flags, stream))

#define BATCH_PARAMETERS                                                                                      \
    CUdeviceptr *to, CUdeviceptr *from, size_t *sizes, size_t count, CUmemcpyAttributes *hints, size_t *hinted,     \
        size_t hint_count
#define BATCH_ARGUMENTS to, from, sizes, count, hints, hinted, hint_count

ANYWHERE(cuMemcpyBatchAsync, _ptsz, stream, linear_batch(to, from, sizes, count),
         (BATCH_PARAMETERS, size_t *failed, CUstream stream), (BATCH_ARGUMENTS, failed, stream))
ANYWHERE(cuMemcpyBatchAsync_v2, _ptsz, stream, linear_batch(to, from, sizes, count),
         (BATCH_PARAMETERS, CUstream stream), (BATCH_ARGUMENTS, stream))
ANYWHERE(cuMemcpy3DBatchAsync, _ptsz, stream, solid_batch(copies, count),
         (size_t count, CUDA_MEMCPY3D_BATCH_OP *copies, size_t *failed, unsigned long long flags, CUstream stream),
         (count, copies, failed, flags, stream))
ANYWHERE(cuMemcpy3DBatchAsync_v2, _ptsz, stream, solid_batch(copies, count),
         (size_t count, CUDA_MEMCPY3D_BATCH_OP *copies, unsigned long long flags, CUstream stream),
         (count, copies, flags, stream))
