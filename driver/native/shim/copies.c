/* Fills and copies. Within a GPU they take its processors' time, as kernels do, and meet the same gate.
 *
 * Those to and from the host or a peer run on the copy engines, beside other tenants' kernels, and are not held. */
#include "shim.h"

/* Work of about one size takes about one time. */
#define ON_DEVICE(symbol, suffix, stream, size, parameters, arguments)                                        \
    TWINS(symbol, suffix, stream, sized(NULL, size), parameters, arguments)

#define FILLS(bits, type)                                                                                     \
    ON_DEVICE(cuMemsetD##bits##_v2, _ptds, NULL, count, (CUdeviceptr to, type value, size_t count),           \
              (to, value, count))                                                                             \
    ON_DEVICE(cuMemsetD##bits##Async, _ptsz, stream, count,                                                   \
              (CUdeviceptr to, type value, size_t count, CUstream stream), (to, value, count, stream))        \
    ON_DEVICE(cuMemsetD2D##bits##_v2, _ptds, NULL, width * height,                                            \
              (CUdeviceptr to, size_t pitch, type value, size_t width, size_t height),                        \
              (to, pitch, value, width, height))                                                              \
    ON_DEVICE(cuMemsetD2D##bits##Async, _ptsz, stream, width * height,                                        \
              (CUdeviceptr to, size_t pitch, type value, size_t width, size_t height, CUstream stream),       \
              (to, pitch, value, width, height, stream))

FILLS(8, unsigned char)
FILLS(16, unsigned short)
FILLS(32, unsigned)

ON_DEVICE(cuMemcpyDtoD_v2, _ptds, NULL, size, (CUdeviceptr to, CUdeviceptr from, size_t size), (to, from, size))
ON_DEVICE(cuMemcpyDtoDAsync_v2, _ptsz, stream, size, (CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream),
          (to, from, size, stream))
ON_DEVICE(cuMemcpyDtoA_v2, _ptds, NULL, size, (CUarray to, size_t at, CUdeviceptr from, size_t size),
          (to, at, from, size))
ON_DEVICE(cuMemcpyAtoD_v2, _ptds, NULL, size, (CUdeviceptr to, CUarray from, size_t at, size_t size),
          (to, from, at, size))
ON_DEVICE(cuMemcpyAtoA_v2, _ptds, NULL, size, (CUarray to, size_t to_at, CUarray from, size_t from_at, size_t size),
          (to, to_at, from, from_at, size))

CUresult cuMemcpyDtoH_v2(void *to, CUdeviceptr from, size_t size) {
    return waited(DRIVER(cuMemcpyDtoH_v2, to, from, size));
}

CUresult cuMemcpyDtoH_v2_ptds(void *to, CUdeviceptr from, size_t size) {
    return waited(DRIVER(cuMemcpyDtoH_v2_ptds, to, from, size));
}

/* The other calls leave the direction to their arguments. Each function below gives the size of a copy that stays
 * on the device, and 0 for any other. */

static bool is_on_device(CUdeviceptr pointer) {
    unsigned type = 0;
    DRIVER(cuPointerGetAttributes, 1, &(CUpointer_attribute){CU_POINTER_ATTRIBUTE_MEMORY_TYPE}, (void *[]){&type}, pointer);
    return type == CU_MEMORYTYPE_DEVICE;
}

static size_t linear(CUdeviceptr to, CUdeviceptr from, size_t size) {
    return is_on_device(to) && is_on_device(from) ? size : 0;
}

static bool is_inside(CUmemorytype type, CUdeviceptr pointer) {
    return type == CU_MEMORYTYPE_UNIFIED ? is_on_device(pointer) : type != CU_MEMORYTYPE_HOST;
}

#define STAYS(copy) (is_inside(copy->srcMemoryType, copy->srcDevice) && is_inside(copy->dstMemoryType, copy->dstDevice))

static size_t flat(const CUDA_MEMCPY2D *copy) { return copy && STAYS(copy) ? copy->WidthInBytes * copy->Height : 0; }

static size_t solid(const CUDA_MEMCPY3D *copy) {
    return copy && STAYS(copy) ? copy->WidthInBytes * copy->Height * copy->Depth : 0;
}

/* A batch is judged by its first copy: it may hold thousands, and asking about each would cost more than it saves. */
static size_t linear_batch(const CUdeviceptr *to, const CUdeviceptr *from, const size_t *sizes, size_t count) {
    return count && to && from && sizes ? count * linear(*to, *from, *sizes) : 0;
}

static bool is_operand_inside(const CUmemcpy3DOperand *operand) {
    return operand->type != CU_MEMCPY_OPERAND_TYPE_POINTER || is_on_device(operand->op.ptr.ptr);
}

static size_t solid_batch(const CUDA_MEMCPY3D_BATCH_OP *first, size_t count) {
    if (!count || !first || !is_operand_inside(&first->src) || !is_operand_inside(&first->dst)) return 0;
    return count * first->extent.width * first->extent.height * first->extent.depth;
}

#define HELD_IF(stream, size, call)                                                                           \
    size_t inside = gpus ? size : 0;                                                                          \
    return inside ? GATED(stream, sized(NULL, inside), call) : call

#define ANYWHERE(symbol, suffix, stream, size, parameters, arguments)                                         \
    CUresult symbol parameters { HELD_IF(legacy(stream), size, DRIVER(symbol, ARGUMENTS arguments)); }        \
    CUresult symbol##suffix parameters { HELD_IF(per_thread(stream), size, DRIVER(symbol##suffix, ARGUMENTS arguments)); }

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
