/* Puts our stubs and hooks in the way of programs that look the driver's functions up, by dlsym or cuGetProcAddress.
 *
 * Lookups arrive before constructors have run, and from inside the driver's own loading. So nothing here
 * takes a lock, opens a socket or starts a thread. */
#include <dlfcn.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "entry.h"
#include "hooks.h"
#include "nccl.h"

struct hook {
    const char *symbol, *name;
    int version;
    bool per_thread;
    void *ours;
};

#define STUB_ONE(symbol, ...) extern char stub_##symbol[] __asm__(#symbol);
#define STUB_TWO(symbol, name, version, suffix, ...) STUB_ONE(symbol, ) STUB_ONE(symbol##suffix, )
CALL_HOOKS(STUB_ONE, STUB_TWO)

#define ROW_LOOKUP(symbol, name, version, parameters) {#symbol, #name, version, false, symbol},
#define ROW_ONE(symbol, name, version, parameters) {#symbol, #name, version, false, stub_##symbol},
#define ROW_TWO(symbol, name, version, suffix, twin_version, parameters)                                      \
    ROW_ONE(symbol, name, version, ) {#symbol #suffix, #name, twin_version, true, stub_##symbol##suffix},
static const struct hook hooks[] = {
    LOOKUP_HOOKS(ROW_LOOKUP)
    CALL_HOOKS(ROW_ONE, ROW_TWO)
    {"nvmlDeviceGetMemoryInfo", "nvml", 0, false, nvmlDeviceGetMemoryInfo},
    {"nvmlDeviceGetMemoryInfo_v2", "nvml", 0, false, nvmlDeviceGetMemoryInfo_v2},
};
#define HOOK_COUNT (sizeof hooks / sizeof *hooks)

/* What cuGetProcAddress gave for a hook, in case the driver exports no symbol for it. */
static void *_Atomic unexported[HOOK_COUNT];

typedef void *lookup_function(void *, const char *);

static lookup_function *real_dlsym(void) {
    static lookup_function *_Atomic known;
    if (!known) known = (lookup_function *)dlvsym(RTLD_NEXT, "dlsym", OLDEST_GLIBC);
    return known;
}

/* Not as a tail call, or glibc would look after our caller, and find us. */
static void *after_us(const char *symbol) {
    void *volatile found = real_dlsym()(RTLD_NEXT, symbol);
    return found;
}

static bool begins(const char *text, const char *start) { return !strncmp(text, start, strlen(start)); }

static bool is_cudas(const char *symbol) { return begins(symbol, "cu") && symbol[2] >= 'A' && symbol[2] <= 'Z'; }

/* These are neither held nor counted as activity. */
static bool needs_no_gpu(const char *name) {
    return begins(name, "cuGetProcAddress") || begins(name, "cuGetError") || begins(name, "cuDriverGetVersion") ||
           begins(name, "cuCheckpointProcessGet");
}

static const struct hook *hook_for(const char *symbol) {
    bool drivers = begins(symbol, "nvml") || is_cudas(symbol);
    for (size_t i = 0; drivers && i < HOOK_COUNT; i++)
        if (!strcmp(hooks[i].symbol, symbol)) return &hooks[i];
    return NULL;
}

/* By SONAME, and only if the program has loaded it: an image may bring a newer libcuda than the node's. */
static void *exported(const char *symbol) {
    static void *_Atomic cuda, *_Atomic nvml;
    void *_Atomic *library = symbol[0] == 'c' ? &cuda : &nvml;
    if (!*library)
        *library = dlopen(library == &cuda ? "libcuda.so.1" : "libnvidia-ml.so.1", RTLD_LAZY | RTLD_NOLOAD);
    return *library ? real_dlsym()(*library, symbol) : NULL;
}

void *driver_symbol(const char *symbol) {
    void *address = exported(symbol);
    const struct hook *hook = address ? NULL : hook_for(symbol);
    return hook ? unexported[hook - hooks] : address;
}

bool load_driver(void) { return exported("cuInit") || dlopen("libcuda.so.1", RTLD_LAZY); }

/* What the program would have been linked to without us. A driver that a plugin has loaded is not in our scope. */
void *next_definition(const char *symbol) {
    return after_us(symbol) ?: load_driver() ? exported(symbol) : NULL;
}

static bool is_stub(const void *address) {
    return (uintptr_t)address - (uintptr_t)stubs < (uintptr_t)(spare_entries + SPARE_ENTRIES - entries) * STUB_SIZE;
}

/* A stub that leads to this very function, whatever its name and ABI. */
static void *stub_for(const char *name, void *function) {
    if (needs_no_gpu(name) || is_stub(function)) return function;
    for (size_t i = 0; i < SPARE_ENTRIES; i++) {
        struct entry *entry = &spare_entries[((uintptr_t)function / 16 + i) % SPARE_ENTRIES];
        void *known = NULL;
        if (!atomic_compare_exchange_strong(&entry->target, &known, function) && known != function) continue;
        if (!entry->name) entry->name = strdup(name) ?: "";
        return stubs[entry - entries];
    }
    return function;
}

/* The real dlsym cannot tell our caller's scope from ours, so it may miss a driver that the caller would have found. */
static void *lookup_unhooked(void *handle, const char *symbol) {
    void *drivers = exported(symbol), *found = real_dlsym()(handle, symbol);
    if (is_stub(found) && !drivers) return after_us(symbol);
    if (!found && drivers && handle == RTLD_DEFAULT) found = exported(symbol);
    return found && found == drivers ? stub_for(symbol, found) : found;
}

static bool is_exported_by_us(const char *symbol) {
    for (struct entry *entry = entries; entry < spare_entries; entry++)
        if (!strcmp(entry->name, symbol)) return true;
    return false;
}

static void *lookup_hooked(void *handle, const char *symbol) {
    void *ours = hook_for(symbol)->ours, *drivers = exported(symbol);
    void *found = real_dlsym()(handle, symbol); /* After ours, so that dlerror speaks of the caller's lookup. */
    if (found == ours && !drivers) return after_us(symbol);
    return found && found == drivers ? ours : found;
}

static void *symbol_in(const char *path, int flags, const char *symbol) {
    void *library = dlopen(path, RTLD_LAZY | flags), *found = library ? real_dlsym()(library, symbol) : NULL;
    if (library && flags & RTLD_NOLOAD) dlclose(library);
    return found;
}

static bool is_nccl_hook(const char *symbol, const void *address) {
#define IS_THIS(hook, parameters) || address == hook || (symbol && !strcmp(symbol, #hook))
    return false NCCL_HOOKS(IS_THIS);
}

/* A process may have several copies of NCCL, each in the scope of one plugin. */
void *nccl_symbol(const char *symbol, void *caller) {
    Dl_info from;
    void *found = after_us(symbol);
    if (!found && dladdr(caller, &from)) found = symbol_in(from.dli_fname, RTLD_NOLOAD, symbol);
    return found && !is_nccl_hook(NULL, found) ? found : symbol_in("libnccl.so.2", 0, symbol);
}

/* A program that asks whether it has NCCL must not find our hook and think so. */
static void *lookup_nccl(void *handle, const char *symbol) {
    void *found = real_dlsym()(handle, symbol);
    if (!is_nccl_hook(NULL, found) || symbol_in("libnccl.so.2", RTLD_NOLOAD, symbol)) return found;
    return after_us(symbol);
}

__attribute__((used)) static lookup_function *route_dlsym(void *handle, const char *symbol) {
    if (handle == RTLD_NEXT) return real_dlsym();
    if (hook_for(symbol)) return lookup_hooked;
    if (begins(symbol, "nccl") && is_nccl_hook(symbol, NULL)) return lookup_nccl;
    return is_cudas(symbol) && (is_exported_by_us(symbol) || exported(symbol)) ? lookup_unhooked : real_dlsym();
}

/* glibc answers RTLD_NEXT and RTLD_DEFAULT by who called it, so the real dlsym must be jumped to, with the
 * caller's return address in place. C promises no such jump. */
__asm__(".text\n.globl dlsym\n.type dlsym, %function\n.p2align 4\ndlsym:\n"
#if defined(__x86_64__)
        "endbr64\n"
        "push %rdi\n push %rsi\n push %rax\n"
        "call route_dlsym\n"
        "pop %rcx\n pop %rsi\n pop %rdi\n"
        "jmp *%rax\n"
#else
        "hint 34\n" /* bti c */
        "stp x29, x30, [sp, -32]!\n stp x0, x1, [sp, 16]\n"
        "bl route_dlsym\n mov x16, x0\n"
        "ldp x0, x1, [sp, 16]\n ldp x29, x30, [sp], 32\n"
        "br x16\n"
#endif
        ".size dlsym, . - dlsym\n");

/* Whether the driver gives `address` to one who asks for exactly this hook's version and stream flavour. */
static bool is_given_for(const struct hook *hook, void *address) {
    cuuint64_t flags = hook->per_thread ? CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM : 0;
    void *given = NULL;
    if (DRIVER(cuGetProcAddress_v2, hook->name, &given, hook->version, flags, NULL) != CUDA_SUCCESS)
        DRIVER(cuGetProcAddress, hook->name, &given, hook->version, flags);
    return given == address;
}

/* The driver has chosen the ABI and the flavour. We only recognise its choice, so an ABI newer than we know
 * gets a stub with no hook, instead of being called wrongly. */
static void *swap(const char *name, void *address, int version) {
    const struct hook *same = NULL;
    /* A driver that binds to its own exported symbols has found ours. */
    if (is_stub(address)) return address;
    for (const struct hook *hook = hooks; hook < hooks + HOOK_COUNT; hook++) {
        if (strcmp(hook->name, name) || hook->version > version) continue;
        if (exported(hook->symbol) == address) return hook->ours;
        if ((!same || (!hook->per_thread && hook->version > same->version)) && is_given_for(hook, address))
            same = hook;
    }
    if (!same) return stub_for(name, address);
    unexported[same - hooks] = address;
    return same->ours;
}

CUresult cuGetProcAddress(const char *name, void **function, int version, cuuint64_t flags) {
    TRY(DRIVER(cuGetProcAddress, name, function, version, flags));
    if (name && function && *function) *function = swap(name, *function, version);
    return CUDA_SUCCESS;
}

CUresult cuGetProcAddress_v2(const char *name, void **function, int version, cuuint64_t flags,
                             CUdriverProcAddressQueryResult *status) {
    TRY(DRIVER(cuGetProcAddress_v2, name, function, version, flags, status));
    if (name && function && *function) *function = swap(name, *function, version);
    return CUDA_SUCCESS;
}
