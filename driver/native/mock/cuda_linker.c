/* The JIT linker. It joins PTX texts into one, which then loads as a cubin would, with its symbols still known. */
#include "driver.h"

#include <stdlib.h>
#include <string.h>

enum { PTX_INPUT = 1 };
enum { INFO_LOG_SIZE = 4, ERROR_LOG_SIZE = 6 }; /* CUjit_option */

struct linker {
    struct object object;
    char *text;
    size_t length;
};

API(cuLinkCreate, _v2, 6050, unsigned count, const int *options, void **values, struct linker **linker) {
    ENTER_CONTEXT(context);
    REQUIRE(linker && (!count || (options && values)), INVALID_VALUE);
    for (unsigned i = 0; i < count; i++) /* nothing is logged */
        if (options[i] == INFO_LOG_SIZE || options[i] == ERROR_LOG_SIZE) values[i] = NULL;
    *linker = object_new(LINKER, sizeof **linker);
    return SUCCESS;
}

API(cuLinkAddData, _v2, 6050, struct linker *linker, int type, const char *data, size_t size, const char *name,
    unsigned count, void *options, void **values) {
    ENTER;
    REQUIRE(object_is(linker, LINKER), INVALID_HANDLE);
    REQUIRE(data && size, INVALID_VALUE);
    REQUIRE(type == PTX_INPUT, NOT_SUPPORTED);
    size = strnlen(data, size);
    char *text = realloc(linker->text, linker->length + size + 2);
    REQUIRE(text, OUT_OF_MEMORY);
    strcpy(mempcpy(text + linker->length, data, size), "\n");
    linker->text = text;
    linker->length += size + 1;
    return SUCCESS;
}

API(cuLinkComplete, , 5050, struct linker *linker, void **image, size_t *size) {
    ENTER;
    REQUIRE(object_is(linker, LINKER), INVALID_HANDLE);
    REQUIRE(image && linker->text, INVALID_VALUE);
    *image = linker->text;
    if (size) *size = linker->length + 1;
    return SUCCESS;
}

API(cuLinkDestroy, , 5050, struct linker *linker) {
    ENTER;
    REQUIRE(object_is(linker, LINKER), INVALID_HANDLE);
    free(linker->text);
    object_destroy(linker);
    return SUCCESS;
}
