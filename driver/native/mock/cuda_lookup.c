/* What a client may ask before cuInit: entry points, the version, and the names of errors. */
#include "driver.h"

#include <string.h>

enum { PER_THREAD_FLAG = 2 };
enum { FOUND, NO_SUCH_SYMBOL, VERSION_TOO_LOW };

extern struct offer __start_offers[] __attribute__((visibility("hidden")));
extern struct offer __stop_offers[] __attribute__((visibility("hidden")));

/* The newest ABI that is no newer than `version`; its per-thread twin if that is asked for and there is one. */
API(cuGetProcAddress, _v2, 12000, const char *name, void **function, int version, uint64_t flags, int *status) {
    REQUIRE(name && function && version <= driver_version() && flags <= PER_THREAD_FLAG, INVALID_VALUE);
    const struct offer *best = NULL;
    bool known = false;
    for (const struct offer *offer = __start_offers; offer < __stop_offers; offer++) {
        if (strcmp(offer->name, name) || offer->version > driver_version()) continue;
        known = true;
        if (offer->version > version || (offer->per_thread && flags != PER_THREAD_FLAG)) continue;
        if (!best || 2 * offer->version + offer->per_thread > 2 * best->version + best->per_thread) best = offer;
    }
    *function = best ? best->function : NULL;
    if (status) *status = best ? FOUND : known ? VERSION_TOO_LOW : NO_SUCH_SYMBOL;
    return SUCCESS;
}

API(cuGetProcAddress, , 11030, const char *name, void **function, int version, uint64_t flags) {
    TRY(cuGetProcAddress_v2(name, function, version, flags, NULL));
    return *function ? SUCCESS : NOT_FOUND;
}

/* The tables are NVIDIA's secret. Without them the CUDA runtime, and so PyTorch, stops here. */
API(cuGetExportTable, , 3000, const void **table, const void *uuid) { return NOT_SUPPORTED; }

API(cuDriverGetVersion, , 2020, int *version) {
    REQUIRE(version, INVALID_VALUE);
    *version = driver_version();
    return SUCCESS;
}

API(cuGetErrorName, , 6000, CUresult error, const char **name) {
#define AS_CASE(id, code) case id: *name = "CUDA_ERROR_" #id; return SUCCESS;
    REQUIRE(name, INVALID_VALUE);
    switch (error) {
    case SUCCESS: *name = "CUDA_SUCCESS"; return SUCCESS;
    CUDA_ERRORS(AS_CASE)
    }
    *name = NULL;
    return INVALID_VALUE;
}

API(cuGetErrorString, , 6000, CUresult error, const char **text) {
    TRY(cuGetErrorName(error, text));
    if (error == OUT_OF_MEMORY) *text = "out of memory";
    return SUCCESS;
}
