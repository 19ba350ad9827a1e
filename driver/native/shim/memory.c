/* Plain, pitched, managed and array memory. Each is booked before the driver is asked, so that a slice never
 * holds its neighbour's memory even for a moment. */
#include "shim.h"

#define PITCH_UNIT 512
#define LARGE (256 * MIB) /* Before so much is granted, we look for memory that no hook has seen. */

/* The driver gives large allocations whole pages of 2 MiB, and packs small ones into shared pages. */
static uint64_t footprint(uint64_t size) { return round_up(size, size > MIB ? 2 * MIB : 512); }

static uint64_t product(uint64_t a, uint64_t b) {
    uint64_t result;
    return __builtin_mul_overflow(a, b, &result) ? NEVER : min(result, NEVER);
}

static CUresult book(struct block *block, enum space space, uint64_t size) {
    struct context *context;
    TRY(context_of(NULL, &context));
    *block = (struct block){
        .space = space, .gpu = context->gpu, .owner = context->parent ?: context, .charge = footprint(size)};
    if (block->gpu && size >= LARGE) catch_up(block->gpu, card_free(context));
    return reserve(block->gpu, block->charge);
}

#define ALLOCATE(space, size, allocate, made)                                                                 \
    struct block block;                                                                                       \
    TRY(book(&block, space, size));                                                                           \
    CUresult result = PATIENTLY(block.gpu, block.charge, allocate);                                           \
    if (result != CUDA_SUCCESS) {                                                                             \
        refund(block.gpu, block.charge);                                                                      \
    } else if (block.gpu) {                                                                                   \
        block.key = (uint64_t)(made);                                                                         \
        if (block.managed) count_managed(block.gpu, block.charge);                                            \
        remember(block);                                                                                      \
    }                                                                                                         \
    return result

/* What we do not know is passed on: it may be imported, a graph's, or on a GPU that is not sliced. */
#define FREE(space, key, release)                                                                             \
    ({                                                                                                        \
        struct block *block = take(space, (uint64_t)(key));                                                   \
        CUresult result = RELEASE(key, release);                                                              \
        settle(block, result);                                                                                \
        result;                                                                                               \
    })

CUresult cuMemAlloc_v2(CUdeviceptr *made, size_t size) {
    ALLOCATE(POINTER, size, DRIVER(cuMemAlloc_v2, made, size), *made);
}

/* Charged in full, since all of it may come to the device. */
static CUresult allocate_managed(CUdeviceptr *made, size_t size, unsigned flags) {
    ALLOCATE(POINTER, size, (block.managed = true, DRIVER(cuMemAllocManaged, made, size, flags)), *made);
}

CUresult cuMemAllocManaged(CUdeviceptr *made, size_t size, unsigned flags) {
    TRY(allocate_managed(made, size, flags));
    add_to_context(*made, HAS_MANAGED_MEMORY, false);
    return CUDA_SUCCESS;
}

/* The pitch is the driver's to choose. If it is wider than we guessed, the rest is booked afterwards. */
static CUresult pay_for_pitch(struct block *block, CUresult result, CUdeviceptr *made, size_t *pitch, size_t height) {
    if (result != CUDA_SUCCESS) return result;
    uint64_t more = less(footprint(product(*pitch, height)), block->charge);
    if ((result = reserve(block->gpu, more)) == CUDA_SUCCESS)
        block->charge += more;
    else
        DRIVER(cuMemFree_v2, *made);
    return result;
}

CUresult cuMemAllocPitch_v2(CUdeviceptr *made, size_t *pitch, size_t width, size_t height, unsigned element) {
    ALLOCATE(POINTER, product(round_up(width, PITCH_UNIT), height),
             pay_for_pitch(&block, DRIVER(cuMemAllocPitch_v2, made, pitch, width, height, element), made, pitch, height),
             *made);
}

CUresult cuMemFree_v2(CUdeviceptr pointer) {
    CUresult freed = FREE(POINTER, pointer, DRIVER(cuMemFree_v2, pointer));
    struct context *context = sliced_context(NULL);
    if (context) recount_pools(context->gpu);
    return freed;
}

CUresult cuMemFreeAsync(CUdeviceptr pointer, CUstream stream) {
    return FREE(POINTER, pointer, DRIVER(cuMemFreeAsync, pointer, stream));
}

CUresult cuMemFreeAsync_ptsz(CUdeviceptr pointer, CUstream stream) {
    return FREE(POINTER, pointer, DRIVER(cuMemFreeAsync_ptsz, pointer, stream));
}

/* By CUarray_format. Video formats, whose planes differ, are taken at their widest. */
static uint64_t bits_per_element(unsigned format, unsigned channels) {
    switch (format) {
    case 0x01: case 0x08: return 8ull * channels;
    case 0x02: case 0x09: case 0x10: return 16ull * channels;
    case 0x03: case 0x0a: case 0x20: return 32ull * channels;
    case 0x50: return 32;
    case 0x91: case 0x92: case 0x97: case 0x98: return 4; /* Block-compressed. */
    case 0x93 ... 0x96: case 0x99 ... 0x9e: return 8;
    case 0xb0: return 12;
    case 0xc0 ... 0xcb: return ((format - 0xc0) / 3 % 2 ? 16 : 8) << (format - 0xc0) % 3; /* Normalised. */
    default: return 64;
    }
}

static uint64_t array_size(const CUDA_ARRAY3D_DESCRIPTOR *shape, unsigned levels) {
    /* These get their memory later, from cuMemCreate. */
    if (!shape || shape->Flags & (CUDA_ARRAY3D_SPARSE | CUDA_ARRAY3D_DEFERRED_MAPPING)) return 0;
    bool layers = shape->Flags & (CUDA_ARRAY3D_LAYERED | CUDA_ARRAY3D_CUBEMAP);
    uint64_t bits = 0, width = shape->Width, height = shape->Height, depth = shape->Depth;
    for (unsigned level = 0; level < max(levels, 1) && (width || height || (depth && !layers)); level++) {
        uint64_t elements = product(product(max(width, 1), max(height, 1)), max(depth, 1));
        bits = min(bits + product(elements, bits_per_element(shape->Format, shape->NumChannels)), NEVER);
        width /= 2;
        height /= 2;
        depth /= layers ? 1 : 2;
    }
    return bits / 8;
}

CUresult cuArrayCreate_v2(CUarray *made, const CUDA_ARRAY_DESCRIPTOR *flat) {
    CUDA_ARRAY3D_DESCRIPTOR shape = {0};
    if (flat) shape = (CUDA_ARRAY3D_DESCRIPTOR){flat->Width, flat->Height, 0, flat->Format, flat->NumChannels, 0};
    ALLOCATE(ARRAY, array_size(&shape, 1), DRIVER(cuArrayCreate_v2, made, flat), *made);
}

CUresult cuArray3DCreate_v2(CUarray *made, const CUDA_ARRAY3D_DESCRIPTOR *shape) {
    ALLOCATE(ARRAY, array_size(shape, 1), DRIVER(cuArray3DCreate_v2, made, shape), *made);
}

CUresult cuMipmappedArrayCreate(CUmipmappedArray *made, const CUDA_ARRAY3D_DESCRIPTOR *shape, unsigned levels) {
    ALLOCATE(ARRAY, array_size(shape, levels), DRIVER(cuMipmappedArrayCreate, made, shape, levels), *made);
}

CUresult cuArrayDestroy(CUarray array) {
    TRY(FREE(ARRAY, array, DRIVER(cuArrayDestroy, array)));
    forget_owned_by(array);
    return CUDA_SUCCESS;
}

CUresult cuMipmappedArrayDestroy(CUmipmappedArray array) {
    TRY(FREE(ARRAY, array, DRIVER(cuMipmappedArrayDestroy, array)));
    forget_owned_by(array);
    return CUDA_SUCCESS;
}

/* The allocators from before CUDA 3.2 have 32-bit pointers. No toolkit still emits them, and a slice refuses. */
static CUresult outside_slices_only(void) {
    struct context *context;
    TRY(context_of(NULL, &context));
    return context->gpu ? CUDA_ERROR_NOT_SUPPORTED : CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr_v1 *made, unsigned size) {
    TRY(outside_slices_only());
    return DRIVER(cuMemAlloc, made, size);
}

CUresult cuMemAllocPitch(CUdeviceptr_v1 *made, unsigned *pitch, unsigned width, unsigned height, unsigned element) {
    TRY(outside_slices_only());
    return DRIVER(cuMemAllocPitch, made, pitch, width, height, element);
}

CUresult cuArrayCreate(CUarray *made, const CUDA_ARRAY_DESCRIPTOR_v1 *shape) {
    TRY(outside_slices_only());
    return DRIVER(cuArrayCreate, made, shape);
}

CUresult cuArray3DCreate(CUarray *made, const CUDA_ARRAY3D_DESCRIPTOR_v1 *shape) {
    TRY(outside_slices_only());
    return DRIVER(cuArray3DCreate, made, shape);
}
