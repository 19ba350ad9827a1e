/* The mock libcuda.so.1: our own declarations of the driver's ABI, and what its parts share.
 *
 * One mutex guards everything in the process, and is let go only to sleep. A thread that sleeps may keep its
 * context's lock (cuda_lock.c). Handles point at objects whose memory is never given back, so a stale handle is an
 * error and not a crash.
 */
#pragma once

#include "device.h"

#include <pthread.h>

/* Ask for the first versions of the symbols that moved in glibc 2.32 and 2.34, so that old images load us. */
#if defined(__x86_64__)
#define FIRST_VERSION(name) __asm__(".symver " #name "," #name "@GLIBC_2.2.5")
#else
#define FIRST_VERSION(name) __asm__(".symver " #name "," #name "@GLIBC_2.17")
#endif

#define CUDA_ERRORS(X) \
    X(INVALID_VALUE, 1) X(OUT_OF_MEMORY, 2) X(NOT_INITIALIZED, 3) X(NO_DEVICE, 100) X(INVALID_DEVICE, 101) \
    X(INVALID_CONTEXT, 201) X(UNSUPPORTED_LIMIT, 215) X(FILE_NOT_FOUND, 301) X(OPERATING_SYSTEM, 304) \
    X(INVALID_HANDLE, 400) X(ILLEGAL_STATE, 401) X(NOT_FOUND, 500) X(NOT_READY, 600) \
    X(CONTEXT_IS_DESTROYED, 709) X(HOST_MEMORY_ALREADY_REGISTERED, 712) X(HOST_MEMORY_NOT_REGISTERED, 713) \
    X(NOT_PERMITTED, 800) X(NOT_SUPPORTED, 801) X(STREAM_CAPTURE_UNSUPPORTED, 900) \
    X(STREAM_CAPTURE_INVALIDATED, 901) X(STREAM_CAPTURE_MERGE, 902) X(STREAM_CAPTURE_UNMATCHED, 903) \
    X(STREAM_CAPTURE_UNJOINED, 904) X(STREAM_CAPTURE_ISOLATION, 905) X(STREAM_CAPTURE_IMPLICIT, 906) \
    X(CAPTURED_EVENT, 907) X(STREAM_CAPTURE_WRONG_THREAD, 908) X(UNKNOWN, 999)
#define AS_ENUM(name, code) name = code,
typedef enum { SUCCESS, CUDA_ERRORS(AS_ENUM) } CUresult;

#define REQUIRE(condition, error) \
    do { \
        if (!(condition)) return error; \
    } while (0)
#define TRY(call) \
    do { \
        CUresult failure = (call); \
        if (failure) return failure; \
    } while (0)

/* Entry points */

struct offer {
    const char *name;
    int version, per_thread;
    void *function;
};

#define DEFINE(symbol, name, version, per_thread, ...) \
    EXPORT CUresult symbol(__VA_ARGS__); \
    __attribute__((used, section("offers"), aligned(8))) static struct offer offer_##symbol = { \
        #name, version, per_thread, symbol}; \
    CUresult symbol(__VA_ARGS__)

/* Exports `name` with the suffix `abi`, and offers it through cuGetProcAddress from `version` on. */
#define API(name, abi, version, ...) DEFINE(name##abi, name, version, false, __VA_ARGS__)

/* The same with a twin (_ptsz or _ptds), in which stream 0 is the thread's own. The body sees `per_thread`. */
#define SPREAD(...) __VA_ARGS__
#define TWINS(name, abi, twin, version, parameters, arguments) \
    static CUresult name##abi##_body(bool per_thread, SPREAD parameters); \
    DEFINE(name##abi, name, version, false, SPREAD parameters) { return name##abi##_body(false, SPREAD arguments); } \
    DEFINE(name##abi##twin, name, MAX(version, 7000), true, SPREAD parameters) { \
        return name##abi##_body(true, SPREAD arguments); \
    } \
    static CUresult name##abi##_body(bool per_thread, SPREAD parameters)

/* Holds the driver's mutex until the function returns. */
#define ENTER \
    __attribute__((cleanup(driver_leave))) CUresult refusal = driver_enter(); \
    REQUIRE(!refusal, refusal)
/* These two also declare the variable that they name. */
#define ENTER_CONTEXT(context) \
    ENTER; \
    struct context *context; \
    TRY(context_current(&context))
#define ENTER_STREAM(stream, handle) \
    ENTER; \
    struct stream *stream; \
    TRY(stream_resolve(handle, per_thread, &stream))
/* The same for calls that need the context's lock. The handle may go stale while they wait for it. */
#define LOCK_CONTEXT(context) \
    ENTER_CONTEXT(context); \
    if (lock_wait(context)) TRY(context_current(&context))
#define LOCK_STREAM(stream, handle) \
    ENTER_STREAM(stream, handle); \
    if (lock_wait(stream->context)) TRY(stream_resolve(handle, per_thread, &stream))
/* Makes the call last for at least one of the context's `struct costs`, counted from here. */
#define SPEND(context, cost) (busy_until = now_ns() + (context)->device->gpu->facts.costs.cost)

/* Objects */

enum kind { CONTEXT = 1, GREEN, STREAM, EVENT, MODULE, FUNCTION, LIBRARY, LIBRARY_KERNEL, CAPTURE, GRAPH, NODE,
            EXECUTABLE, ALLOCATION, POOL, PHYSICAL, MAPPING, ARRAY, LINKER, KINDS };

struct object {
    enum kind kind; /* 0 once destroyed */
    struct object *newer, *older;
};

void *object_new(enum kind kind, size_t size);
void object_destroy(void *object);
bool object_is(const void *handle, enum kind kind);
extern struct object *newest[KINDS];
/* The body may destroy the object that it is at. */
#define EACH(type, name, kind) \
    for (type *name = (type *)newest[kind], *name##_next; name && (name##_next = (type *)name->object.older, true); \
         name = name##_next)

enum limit { STACK_SIZE, PRINTF_FIFO_SIZE, MALLOC_HEAP_SIZE, MEMORY_LIMITS, LIMITS = 7 }; /* CUlimit */

struct context {
    struct object object;
    struct device *device;
    int ordinal, queue, references;
    bool primary, active, locked;
    unsigned flags;
    struct context *owner; /* of its memory, modules and limits: itself, or a green context's primary one */
    struct green *green;
    uint64_t id, small_bytes;
    uint64_t code_bytes; /* modules, kernels and executable graphs */
    uint64_t limits[LIMITS];
    struct stream *legacy;
    uint64_t blocking_tail[LANES];  /* the latest work that the legacy stream must follow */
    uint64_t awaited[LANES][LANES]; /* how far each lane is already ordered after each other */
    struct event *(*marks)[RING];   /* whose timestamp a ring entry holds */
    struct callbacks *callbacks[LANES];
};

/* A place in a lane: reached once `count` of its entries have ended. */
struct point {
    struct device *device;
    int queue, lane;
    uint64_t count;
};

struct stream {
    struct object object;
    struct context *context;
    struct point tail;
    uint64_t id, thread; /* the owner of a per-thread stream */
    int priority;
    bool blocking;
    bool off_gpu; /* its latest entry does not run on the GPU's processors */
    struct capture *capture;
    bool unjoined;     /* has captured work that no other stream waits for */
    uint64_t captured; /* how many times it gained work */
};

struct event {
    struct object object;
    struct context *context;
    unsigned flags;
    struct point point; /* count 0: never recorded */
    uint64_t ended;     /* kept here once the ring has come round */
    uint64_t capture_id, captured;
    struct stream *captured_in;
};

enum capture_mode { GLOBAL, THREAD_LOCAL, RELAXED };

struct capture {
    struct object object;
    uint64_t id, thread;
    enum capture_mode mode;
    bool invalidated, owns_graph;
    struct stream *origin;
    struct graph *graph;
};

enum source { PLAIN, MANAGED, HOST, REGISTERED, POOLED, GRAPH_OWNED, IMPORTED, RESERVED, VARIABLE };

struct allocation {
    struct object object;
    enum source source;
    char *address;
    uint64_t size;
    struct context *context; /* if it dies with one */
    int ordinal;
    struct pool *pool;
    struct block *block;
    bool resident; /* graph memory: between the launch that allocates it and its free */
    bool exported;
};

enum location_type { ON_DEVICE = 1, ON_HOST = 2, ON_CURRENT_NUMA_NODE = 4, ON_PART_OF_DEVICE = 6 };
struct location {
    int type, id;
};

struct pool_properties {
    int allocation_type, handle_types;
    struct location location;
    void *unused;
    size_t most;
    char reserved[56];
};

/* What a stream runs, and what a graph is made of. The first values are CUgraphNodeType's. */
enum command_kind { KERNEL = 0, COPY = 1, FILL = 2, CALL = 3, CHILD = 4, EMPTY = 5, AWAIT = 6, RECORD = 7,
                    ALLOCATE = 10, RELEASE = 11, VALUE = 12 };

struct command {
    enum command_kind kind;
    uint64_t nanoseconds;
    union {
        struct {
            struct { uint32_t *counter, target; } meeting; /* a kernel with a counter waits for its peers */
            struct function *function;
            struct context *context; /* NULL if there was none when its node was made */
        };
        struct { void *to; const void *from; size_t bytes; enum copy_engine engine; } copy;
        struct { void *address; uint64_t operand; unsigned comparison; bool wide, writes; } value;
        struct { void *to; uint32_t pattern; size_t bytes; } fill;
        struct { void (*function)(void *); void *argument; } call;
        struct event *event;
        struct allocation *allocation;
        struct graph *child;
    };
    bool overlaps; /* a kernel that may begin before the one ahead of it has ended */
};

struct node {
    struct object object;
    struct command command;
    struct node *next;
};

struct graph {
    struct object object;
    struct node *first, **last;
};

#define EACH_NODE(node, graph) for (struct node *node = (graph)->first; node; node = node->next)

/* What the mock reads in a PTX, cubin or fatbin image. Only PTX has symbols. */
struct image {
    uint64_t size; /* of its code and its variables */
    struct symbol {
        struct symbol *next;
        bool is_kernel;
        uint64_t size; /* of a variable, or of a kernel's local arrays */
        char name[];
    } *symbols;
};

/* A CUmodule or a CUlibrary. A library has a module in each context that has needed it, and shares its image. */
struct module {
    struct object object;
    struct image image;
    struct context *context;
    struct module *library;
    struct function *functions;
    struct variable *variables;
};

struct arguments {
    uint64_t nanoseconds;
    uint32_t *counter, target;
};

/* A module's CUfunction, or a library's CUkernel. */
struct function {
    struct object object;
    struct module *module;
    struct function *next;
    char *name;
    uint64_t local_bytes;
    struct arguments preset; /* by cuParamSetv, for the oldest launch calls */
};

struct kernel_parameters {
    struct function *function;
    unsigned grid[3], block[3], shared_bytes;
    void **arguments, **extra;
};

static inline uint64_t round_up(uint64_t value, uint64_t unit) {
    return value > UINT64_MAX - unit ? UINT64_MAX / unit * unit : (value + unit - 1) / unit * unit;
}

/* cuda_device.c */
extern pthread_mutex_t driver_mutex;
extern __thread bool in_callback;
extern __thread uint64_t busy_until;
extern bool launches_block, driver_started, driver_forked;
extern int calls_under_way;
/* The CUDA version of the GPUs' driver. It needs no cuInit. */
int driver_version(void);
/* While this is on, every call but the checkpoint calls and those of cuda_lookup.c blocks as it enters. */
void driver_block_calls(bool on);
CUresult driver_enter(void);
void driver_leave(CUresult *refusal);
uint64_t new_id(void);
uint64_t thread_id(void);
CUresult device_at(int ordinal, struct device **device);
/* The ordinal of the GPU with this UUID, or `otherwise` if the process does not see it. */
int uuid_ordinal(const uint8_t uuid[16], int otherwise);
/* The ordinal of the GPU that a location names, or -1 for the host. */
CUresult location_ordinal(struct location location, int *ordinal);

/* cuda_checkpoint.c and cuda_restorer.c */
#define CHECKPOINT_VERSION 12080
#define FAULT_POLL (20 * MS)
void restorer_start(struct device *device);
/* The id of a process's restore thread, or 0. */
int restorer_thread(int pid);

/* cuda_context.c */
CUresult context_current(struct context **context);
/* NULL means the current one. */
CUresult context_resolve(struct context *handle, struct context **context);
/* The current context if it is on this GPU, or else the GPU's primary one. NULL if neither is active. */
struct context *context_on(int ordinal);
/* Waits for the context's work, and for that of its green contexts. */
void context_drain(struct context *context);
/* With an `owner`, it becomes a green context of that primary one. */
CUresult context_activate(struct context *context, int ordinal, struct context *owner);
void context_deactivate(struct context *context);
CUresult primary_retain(int ordinal, struct context **context);
CUresult primary_release(struct context *context);

/* cuda_limit.c: memory that the driver takes by itself. It goes to the context's owner. */
void limits_start(struct context *context);
void limits_end(struct context *context);
/* May wait, with the context's lock. */
CUresult stack_grow(struct context *context, uint64_t bytes);
CUresult code_take(struct context *context, uint64_t bytes);
void code_give(struct context *context, uint64_t bytes);

/* cuda_lock.c. Each lets go of the driver's mutex if it has to wait. */
/* Returns once no other thread holds the context's lock, and says whether it had to wait. NULL has no lock. */
bool lock_wait(struct context *context);
/* These two hold the lock while they wait. The caller has been through `lock_wait`. */
void locked_await(struct context *context, struct point point);
void locked_drain(struct context *context);

/* cuda_queue.c. Waiting lets go of the driver's mutex. */
bool point_reached(struct point point);
void point_await(struct point point);
struct point lane_tail(struct context *context, int lane);
/* Waits for room in the stream's lane and orders it against the legacy stream. Then a few entries may be added. */
CUresult queue_open(struct stream *stream);
void queue_add(struct stream *stream, struct op op, struct event *marked);
void queue_follow(struct stream *stream, struct point point);
CUresult queue_run(struct stream *stream, const struct command *command);

/* cuda_callback.c: a driver thread runs `command`, or awaits `point`, and then lets the stream go on. */
void callback_add(struct stream *stream, const struct command *command, struct point point);
void callbacks_stop(struct context *context);
void thread_start(void *(*function)(void *), void *argument);

/* cuda_stream.c */
struct stream *stream_new(struct context *context, bool blocking);
CUresult stream_resolve(struct stream *handle, bool per_thread, struct stream **stream);
/* Queues the command, or adds it to the graph being captured. */
CUresult stream_submit(struct stream *stream, struct command command);
/* Fails if a capture forbids waiting for the stream. */
CUresult stream_check_wait(struct stream *stream);
/* Ends a launch: with CUDA_LAUNCH_BLOCKING, by waiting for it. */
void stream_end_launch(struct stream *stream);

/* cuda_event.c */
CUresult event_record(struct event *event, struct stream *stream);
void event_keep_timestamp(struct event *event, struct point overwritten);

/* cuda_capture.c. Each check that fails also invalidates the captures concerned. */
CUresult capture_check_stream(struct stream *stream);
CUresult capture_check_unsafe_call(void);
CUresult capture_check_context(struct context *context);
CUresult capture_check_event(struct event *event);
CUresult capture_invalidate(struct capture *capture, CUresult reason);
CUresult capture_join(struct stream *stream, struct event *event);
void capture_abandon(struct stream *stream);

/* cuda_image.c */
struct image image_read(const void *bytes);
CUresult image_read_file(const char *path, struct image *image);
const struct symbol *image_find(const struct image *image, const char *name, bool is_kernel);
void image_free(struct image *image);

/* cuda_module.c. Loading waits for the context's work with its lock, so the caller has been through `lock_wait`. */
/* The CUfunction that a CUfunction or a CUkernel stands for in the context. */
CUresult function_load(struct function *handle, struct context *context, struct function **function);
void modules_forget_context(struct context *context);

/* cuda_launch.c */
CUresult kernel_command(const struct kernel_parameters *parameters, struct context *context, struct command *command);
/* Loads the kernel and grows the stack for it, as `function_load` does. */
CUresult kernel_prepare(struct function *handle, struct context *context);

/* cuda_graph.c */
struct graph *graph_new(void);
struct node *graph_add(struct graph *graph, struct command command);
/* Adds the nodes of `graph` to `into`, with child graphs spelt out. */
struct graph *graph_flatten(struct graph *into, const struct graph *graph);
void graph_destroy(struct graph *graph);

/* cuda_memory.c */
#define PAGE (2 * MIB)
CUresult memory_take(struct device *device, uint64_t bytes);
struct allocation *allocation_new(enum source source, uint64_t size, int map_flags);
struct allocation *allocation_at(uintptr_t address);
void allocation_destroy(struct allocation *allocation);
CUresult allocation_free(struct allocation *allocation);
void memory_forget_context(struct context *context);

/* cuda_pool.c */
/* What a pool, or a GPU's graphs, have taken from the GPU and handed out. */
struct reserve {
    struct device *device; /* NULL on the host */
    uint64_t used, reserved, most_used, most_reserved;
};
/* The caller has taken the difference from the GPU. */
void reserve_set(struct reserve *reserve, uint64_t reserved);
void reserve_use(struct reserve *reserve, int64_t change);
void reserve_trim(struct reserve *reserve, uint64_t keep);
void pool_release(struct allocation *allocation);
/* Observes the frees that have completed. Then gives back what pools hold beyond their release threshold, or with
 * `all`, beyond what is in use. */
void pools_trim(bool all);

/* cuda_block.c: where a pool's allocations lie. A pool needs every chunk that a block touches. */
#define CHUNK (32 * MIB)
struct block {
    struct block *next; /* by offset */
    uint64_t offset, size;
    uint64_t freed_in; /* a stream's id from cuMemFreeAsync until a synchronisation observes the free; else 0 */
    struct point freed_at;
};
struct placement {
    uint64_t offset, size, needed; /* the last is what the pool must then have reserved */
};
/* With `stream` 0, as if every free had been observed. */
struct placement blocks_place(const struct block *blocks, uint64_t size, uint64_t stream);
struct block *blocks_add(struct block **blocks, struct placement placement);
void blocks_remove(struct block **blocks, struct block *block);
void blocks_observe(struct block **blocks);
uint64_t blocks_needed(const struct block *blocks);

/* cuda_graph_memory.c */
CUresult graph_memory_new(int ordinal, uint64_t size, struct allocation **allocation);
CUresult graph_memory_reserve(int ordinal, uint64_t more);
void graph_memory_set_resident(struct allocation *allocation, bool resident);

/* cuda_pointer.c */
enum memory_type { PAGEABLE, IN_HOST, IN_DEVICE }; /* CUmemorytype, with 0 for what the driver does not know */
struct place {
    enum memory_type type;
    int ordinal;
};
struct place place_of(const void *address);
bool is_allocated(const void *address, size_t bytes);

/* cuda_value.c: carries out a stream's write, or returns once its wait is satisfied. */
void value_apply(const struct command *command);

/* cuda_virtual.c: whether memory is mapped at the address, and if so on which GPU, or -1 for the host. */
bool mapping_ordinal(uintptr_t address, int *ordinal);
/* Whether any physical memory has been exported or imported. */
bool physical_shared(void);

/* cuda_array.c and cuda_data.c */
void arrays_forget_context(struct context *context);
void move_data(const struct command *command);

/* cuda_sharing.c. Memory is exported through a file, which its exporter keeps open. */
/* Makes `*file` if it is -1, and gives a new descriptor for it. */
CUresult share_export(int *file, struct device *device, uint64_t size, int *descriptor);
/* `*ordinal` is -1 for the host. The memory lives at least until the caller closes `*hold`. */
CUresult share_import(void *descriptor, uint64_t *size, int *ordinal, int *hold);
/* Closes the file and gives the memory back, now or as soon as the last descriptor for it has been closed. */
void share_end(int file, struct device *device, uint64_t size);
/* Whether memory that this process has released is still kept by such a descriptor. */
bool shares_lingering(void);
