/* Modules and libraries. Any image has every kernel that is asked for.
 *
 * A module takes memory when it is loaded, and each of its kernels when it is first named. A library takes none
 * until a context needs it, and then has a module there.
 */
#include "driver.h"

#include <stdlib.h>
#include <string.h>

struct variable {
    struct variable *next;
    const struct symbol *symbol;
    struct allocation *allocation;
};

static uint64_t kernel_code(const struct module *module) {
    return module->context->device->gpu->facts.costs.kernel_code;
}

static struct module *module_new(enum kind kind, struct image image) {
    struct module *module = object_new(kind, sizeof *module);
    module->image = image;
    return module;
}

static void unload(struct module *module) {
    for (struct function *function = module->functions; function; function = function->next) {
        if (module->context) code_give(module->context, kernel_code(module));
        free(function->name);
        object_destroy(function);
    }
    for (struct variable *variable; (variable = module->variables); free(variable)) {
        allocation_destroy(variable->allocation);
        module->variables = variable->next;
    }
    if (module->context) code_give(module->context, module->image.size);
    if (!module->library) image_free(&module->image);
    object_destroy(module);
}

void modules_forget_context(struct context *context) {
    EACH(struct module, module, MODULE) if (module->context == context) unload(module);
}

static CUresult await_load(struct context *context) {
    locked_drain(context);
    return context->active ? SUCCESS : CONTEXT_IS_DESTROYED;
}

static CUresult place(struct module **module, struct image image, struct context *context, struct module *library) {
    TRY(code_take(context, image.size));
    *module = module_new(MODULE, image);
    (*module)->context = context->owner;
    (*module)->library = library;
    return SUCCESS;
}

static struct module *module_in(const struct module *library, const struct context *context) {
    EACH(struct module, module, MODULE)
        if (module->library == library && module->context == context->owner) return module;
    return NULL;
}

static CUresult library_module(struct module *library, struct context *context, struct module **module) {
    if (object_is(library, LIBRARY) && !module_in(library, context)) TRY(await_load(context));
    REQUIRE(object_is(library, LIBRARY), INVALID_HANDLE);
    return (*module = module_in(library, context)) ? SUCCESS : place(module, library->image, context, library);
}

/* A module's CUfunction or a library's CUkernel, which is the same handle each time. */
static CUresult function_named(struct module *module, const char *name, struct function **found) {
    REQUIRE(found && name, INVALID_VALUE);
    struct function *function = module->functions;
    while (function && strcmp(function->name, name)) function = function->next;
    if (!function) {
        if (module->context) TRY(code_take(module->context, kernel_code(module)));
        const struct symbol *symbol = image_find(&module->image, name, true);
        function = object_new(module->context ? FUNCTION : LIBRARY_KERNEL, sizeof *function);
        *function = (struct function){function->object, module, module->functions, strdup(name),
                                      .local_bytes = symbol ? symbol->size : 0};
        module->functions = function;
    }
    *found = function;
    return SUCCESS;
}

CUresult function_load(struct function *handle, struct context *context, struct function **function) {
    if (object_is(handle, FUNCTION)) {
        *function = handle;
        return SUCCESS;
    }
    struct module *module;
    REQUIRE(object_is(handle, LIBRARY_KERNEL), INVALID_HANDLE);
    TRY(library_module(handle->module, context, &module));
    return function_named(module, handle->name, function);
}

static CUresult find_variable(struct module *module, const char *name, void **address, size_t *size) {
    REQUIRE(name && (address || size), INVALID_VALUE);
    const struct symbol *symbol = image_find(&module->image, name, false);
    REQUIRE(symbol, NOT_FOUND);
    struct variable *variable = module->variables;
    while (variable && variable->symbol != symbol) variable = variable->next;
    if (!variable) {
        struct allocation *allocation = allocation_new(VARIABLE, MAX(symbol->size, 1), 0);
        REQUIRE(allocation, OUT_OF_MEMORY);
        allocation->ordinal = module->context->ordinal;
        variable = malloc(sizeof *variable);
        *variable = (struct variable){module->variables, symbol, allocation};
        module->variables = variable;
    }
    if (address) *address = variable->allocation->address;
    if (size) *size = symbol->size;
    return SUCCESS;
}

/* The image is at `bytes`, or else in the file at `path`. */
static CUresult read_image(struct image *image, const void *bytes, const char *path) {
    if (!bytes) return image_read_file(path, image);
    *image = image_read(bytes);
    return SUCCESS;
}

static CUresult load_module(struct module **module, const void *bytes, const char *path) {
    LOCK_CONTEXT(context);
    struct image image;
    REQUIRE(module, INVALID_VALUE);
    TRY(read_image(&image, bytes, path));
    CUresult result = await_load(context) ?: place(module, image, context, NULL);
    if (result) image_free(&image);
    return result;
}

API(cuModuleLoad, , 2000, struct module **module, const char *path) { return load_module(module, NULL, path); }
API(cuModuleLoadData, , 2000, struct module **module, const void *image) { return load_module(module, image, NULL); }

API(cuModuleLoadFatBinary, , 2000, struct module **module, const void *image) {
    return load_module(module, image, NULL);
}

API(cuModuleLoadDataEx, , 2010, struct module **module, const void *image, unsigned count, void *options,
    void **values) {
    return load_module(module, image, NULL);
}

API(cuModuleUnload, , 2000, struct module *module) {
    ENTER;
    REQUIRE(object_is(module, MODULE), INVALID_HANDLE);
    REQUIRE(!module->library, NOT_PERMITTED);
    unload(module);
    return SUCCESS;
}

API(cuModuleGetFunction, , 2000, struct function **function, struct module *module, const char *name) {
    ENTER;
    if (object_is(module, MODULE)) lock_wait(module->context);
    return object_is(module, MODULE) ? function_named(module, name, function) : INVALID_HANDLE;
}

API(cuModuleGetGlobal, _v2, 3020, void **address, size_t *size, struct module *module, const char *name) {
    ENTER;
    return object_is(module, MODULE) ? find_variable(module, name, address, size) : INVALID_HANDLE;
}

static CUresult load_library(struct module **library, const void *bytes, const char *path) {
    ENTER;
    struct image image;
    REQUIRE(library, INVALID_VALUE);
    TRY(read_image(&image, bytes, path));
    *library = module_new(LIBRARY, image);
    return SUCCESS;
}

#define OPTIONS void *jit_options, void **jit_values, unsigned jit_count, void *options, void **values, unsigned count

API(cuLibraryLoadData, , 12000, struct module **library, const void *image, OPTIONS) {
    return load_library(library, image, NULL);
}

API(cuLibraryLoadFromFile, , 12000, struct module **library, const char *path, OPTIONS) {
    return load_library(library, NULL, path);
}

API(cuLibraryUnload, , 12000, struct module *library) {
    ENTER;
    REQUIRE(object_is(library, LIBRARY), INVALID_HANDLE);
    EACH(struct module, module, MODULE) if (module->library == library) unload(module);
    unload(library);
    return SUCCESS;
}

API(cuLibraryGetKernel, , 12000, struct function **kernel, struct module *library, const char *name) {
    ENTER;
    return object_is(library, LIBRARY) ? function_named(library, name, kernel) : INVALID_HANDLE;
}

API(cuLibraryGetModule, , 12000, struct module **module, struct module *library) {
    LOCK_CONTEXT(context);
    return module ? library_module(library, context, module) : INVALID_VALUE;
}

API(cuLibraryGetGlobal, , 12000, void **address, size_t *size, struct module *library, const char *name) {
    LOCK_CONTEXT(context);
    struct module *module;
    TRY(library_module(library, context, &module));
    return find_variable(module, name, address, size);
}

API(cuKernelGetFunction, , 12000, struct function **function, struct function *kernel) {
    LOCK_CONTEXT(context);
    return object_is(kernel, LIBRARY_KERNEL) ? function_load(kernel, context, function) : INVALID_HANDLE;
}
