/* Arrays and mipmapped arrays: they take memory, and hold no data. */
#include "driver.h"

enum { LAYERED = 1, CUBEMAP = 4, SPARSE = 0x40, DEFERRED = 0x80, LONGEST_SIDE = 1 << 17 };

struct shape {
    size_t width, height, depth;
    unsigned format, channels, flags;
};

struct flat_shape {
    size_t width, height;
    unsigned format, channels;
};

struct array {
    struct object object;
    struct context *context;
    uint64_t size, taken;
    bool mipmapped;
};

static unsigned channel_bytes(unsigned format) {
    switch (format) {
    case 0x01: case 0x08: return 1;
    case 0x02: case 0x09: case 0x10: return 2;
    case 0x03: case 0x0a: case 0x20: return 4;
    default: return 0; /* video and block-compressed formats */
    }
}

static uint64_t size_of(const struct shape *shape, unsigned levels) {
    uint64_t elements = 0;
    for (unsigned level = 0; level < levels && MAX(MAX(shape->width, shape->height), shape->depth) >> level; level++) {
        uint64_t depth = shape->flags & (LAYERED | CUBEMAP) ? shape->depth : shape->depth >> level;
        elements += MAX(shape->width >> level, 1) * MAX(shape->height >> level, 1) * MAX(depth, 1);
    }
    return round_up(elements * shape->channels * channel_bytes(shape->format), PAGE);
}

/* Sparse and deferred arrays get their memory from cuMemCreate. */
static CUresult create(struct array **array, const struct shape *shape, unsigned levels, bool mipmapped) {
    ENTER_CONTEXT(context);
    REQUIRE(array && shape && shape->width && (shape->channels == 1 || shape->channels == 2 || shape->channels == 4),
            INVALID_VALUE);
    REQUIRE(MAX(MAX(shape->width, shape->height), shape->depth) <= LONGEST_SIDE && channel_bytes(shape->format),
            INVALID_VALUE);
    TRY(capture_check_unsafe_call());
    uint64_t size = size_of(shape, MAX(levels, 1)), taken = shape->flags & (SPARSE | DEFERRED) ? 0 : size;
    TRY(memory_take(context->device, taken));
    *array = object_new(ARRAY, sizeof **array);
    **array = (struct array){(*array)->object, context->owner, size, taken, mipmapped};
    return SUCCESS;
}

static void release(struct array *array) {
    device_give(array->context->device, array->taken);
    object_destroy(array);
}

static CUresult destroy(struct array *array, bool mipmapped) {
    ENTER;
    REQUIRE(object_is(array, ARRAY) && array->mipmapped == mipmapped, INVALID_HANDLE);
    release(array);
    return SUCCESS;
}

void arrays_forget_context(struct context *context) {
    EACH(struct array, array, ARRAY) if (array->context == context) release(array);
}

API(cuArray3DCreate, _v2, 3020, struct array **array, const struct shape *shape) { return create(array, shape, 1, false); }

API(cuArrayCreate, _v2, 3020, struct array **array, const struct flat_shape *flat) {
    REQUIRE(flat, INVALID_VALUE);
    return create(array, &(struct shape){flat->width, flat->height, 0, flat->format, flat->channels, 0}, 1, false);
}

/* In the old ABIs every field of the shape has 32 bits. */

API(cuArray3DCreate, , 2000, struct array **array, const unsigned *field) {
    REQUIRE(field, INVALID_VALUE);
    return create(array, &(struct shape){field[0], field[1], field[2], field[3], field[4], field[5]}, 1, false);
}

API(cuArrayCreate, , 2000, struct array **array, const unsigned *field) {
    REQUIRE(field, INVALID_VALUE);
    return create(array, &(struct shape){field[0], field[1], 0, field[2], field[3], 0}, 1, false);
}

API(cuMipmappedArrayCreate, , 5000, struct array **array, const struct shape *shape, unsigned levels) {
    return create(array, shape, levels, true);
}

API(cuArrayDestroy, , 2000, struct array *array) { return destroy(array, false); }
API(cuMipmappedArrayDestroy, , 5000, struct array *array) { return destroy(array, true); }

/* As on hardware, only a deferred array answers. */
API(cuArrayGetMemoryRequirements, , 11060, size_t size_and_alignment[2], struct array *array, int ordinal) {
    ENTER;
    REQUIRE(size_and_alignment && object_is(array, ARRAY) && !array->taken, INVALID_VALUE);
    size_and_alignment[0] = array->size;
    size_and_alignment[1] = PAGE;
    return SUCCESS;
}
