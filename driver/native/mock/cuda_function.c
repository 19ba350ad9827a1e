/* What the driver says of a kernel. cuFunc* calls take only a CUfunction, and cuKernel* calls only a CUkernel. */
#include "driver.h"

/* CUfunction_attribute */
enum { THREADS_PER_BLOCK, LOCAL_SIZE = 3, REGISTERS, PTX_VERSION, BINARY_VERSION, DYNAMIC_SHARED_SIZE = 8 };
enum { ATTRIBUTES = 16 };

static CUresult name_of(const char **name, struct function *function, enum kind kind) {
    ENTER;
    REQUIRE(name && object_is(function, kind), INVALID_VALUE);
    *name = function->name;
    return SUCCESS;
}

API(cuFuncGetName, , 12030, const char **name, struct function *function) { return name_of(name, function, FUNCTION); }

API(cuKernelGetName, , 12030, const char **name, struct function *kernel) {
    return name_of(name, kernel, LIBRARY_KERNEL);
}

static CUresult describe(int *value, unsigned attribute, const struct function *function, const struct device *device) {
    const struct facts *facts = &device->gpu->facts;
    REQUIRE(value && attribute < ATTRIBUTES, INVALID_VALUE);
    switch (attribute) {
    case THREADS_PER_BLOCK: *value = 1024; break;
    case LOCAL_SIZE: *value = MIN(function->local_bytes, INT32_MAX); break;
    case REGISTERS: *value = 32; break;
    case PTX_VERSION:
    case BINARY_VERSION: *value = 10 * facts->major + facts->minor; break;
    case DYNAMIC_SHARED_SIZE: *value = 48 << 10; break;
    default: *value = 0;
    }
    return SUCCESS;
}

API(cuFuncGetAttribute, , 2020, int *value, unsigned attribute, struct function *function) {
    ENTER;
    REQUIRE(object_is(function, FUNCTION), INVALID_HANDLE);
    return describe(value, attribute, function, function->module->context->device);
}

API(cuKernelGetAttribute, , 12000, int *value, unsigned attribute, struct function *kernel, int ordinal) {
    ENTER;
    struct device *device;
    REQUIRE(object_is(kernel, LIBRARY_KERNEL), INVALID_HANDLE);
    TRY(device_at(ordinal, &device));
    return describe(value, attribute, kernel, device);
}
