/* Executable graphs. Instantiating one takes memory for its nodes, loads its kernels and grows the stack for them. */
#include "driver.h"

enum { AUTO_FREE = 1, UPLOAD = 2 };

struct executable {
    struct object object;
    struct graph *graph; /* its own copy, with child graphs spelt out */
    bool auto_free;
    struct context *context;
    uint64_t context_id, bytes; /* a context that has been reset has a new id, and no longer holds the bytes */
};

struct instantiation {
    uint64_t flags;
    struct stream *upload_stream;
    struct node *failed;
    int result;
};

/* A graph's allocations take memory when it is uploaded or launched: as much as it ever has live at once. */
static CUresult upload(const struct executable *executable) {
    EACH_NODE(node, executable->graph) {
        if (node->command.kind != ALLOCATE) continue;
        int ordinal = node->command.allocation->ordinal;
        int64_t live = 0;
        for (struct node *earlier = executable->graph->first; earlier != node->next; earlier = earlier->next) {
            const struct command *command = &earlier->command;
            if ((command->kind != ALLOCATE && command->kind != RELEASE) || command->allocation->ordinal != ordinal)
                continue;
            if (command->kind == RELEASE) live -= command->allocation->size;
            else if (!command->allocation->resident) live += command->allocation->size;
        }
        TRY(graph_memory_reserve(ordinal, MAX(live, 0)));
    }
    return SUCCESS;
}

static CUresult prepare(struct executable *executable, struct context *current) {
    uint64_t bytes = 0;
    EACH_NODE(node, executable->graph) {
        bytes += current->device->gpu->facts.costs.graph_node;
        if (node->command.kind != KERNEL) continue;
        struct context *context = node->command.context ?: current;
        if (context != current) lock_wait(context);
        TRY(context_resolve(context, &context));
        TRY(kernel_prepare(node->command.function, context));
    }
    REQUIRE(current->active, CONTEXT_IS_DESTROYED);
    TRY(code_take(current, bytes));
    executable->context = current->owner;
    executable->context_id = current->owner->id;
    executable->bytes = bytes;
    return SUCCESS;
}

static void destroy(struct executable *executable) {
    struct context *context = executable->context;
    if (object_is(context, CONTEXT) && context->active && context->id == executable->context_id)
        code_give(context, executable->bytes);
    graph_destroy(executable->graph);
    object_destroy(executable);
}

API(cuGraphInstantiateWithFlags, , 11040, struct executable **made, struct graph *graph, uint64_t flags) {
    LOCK_CONTEXT(context);
    REQUIRE(made && object_is(graph, GRAPH), INVALID_VALUE);
    struct executable *executable = object_new(EXECUTABLE, sizeof *executable);
    executable->graph = graph_flatten(graph_new(), graph);
    executable->auto_free = flags & AUTO_FREE;
    CUresult result = prepare(executable, context) ?: flags & UPLOAD ? upload(executable) : SUCCESS;
    if (result) destroy(executable);
    else *made = executable;
    return result;
}

API(cuGraphInstantiate, , 10000, struct executable **executable, struct graph *graph, struct node **failed, char *log,
    size_t size) {
    return cuGraphInstantiateWithFlags(executable, graph, 0);
}

API(cuGraphInstantiate, _v2, 11000, struct executable **executable, struct graph *graph, struct node **failed,
    char *log, size_t size) {
    return cuGraphInstantiateWithFlags(executable, graph, 0);
}

TWINS(cuGraphInstantiateWithParams, , _ptsz, 12000,
      (struct executable **executable, struct graph *graph, struct instantiation *parameters),
      (executable, graph, parameters)) {
    REQUIRE(parameters, INVALID_VALUE);
    CUresult result = cuGraphInstantiateWithFlags(executable, graph, parameters->flags);
    parameters->failed = NULL;
    parameters->result = result != SUCCESS;
    return result;
}

API(cuGraphExecDestroy, , 10000, struct executable *executable) {
    ENTER;
    REQUIRE(object_is(executable, EXECUTABLE), INVALID_VALUE);
    destroy(executable);
    return SUCCESS;
}

TWINS(cuGraphUpload, , _ptsz, 11010, (struct executable *executable, struct stream *handle), (executable, handle)) {
    LOCK_STREAM(stream, handle);
    REQUIRE(object_is(executable, EXECUTABLE), INVALID_VALUE);
    return upload(executable);
}

static bool only_spins(const struct node *node) {
    return node && node->command.kind == KERNEL && !node->command.meeting.counter;
}

TWINS(cuGraphLaunch, , _ptsz, 10000, (struct executable *executable, struct stream *handle), (executable, handle)) {
    LOCK_STREAM(stream, handle);
    SPEND(stream->context, launch);
    REQUIRE(object_is(executable, EXECUTABLE), INVALID_VALUE);
    TRY(capture_check_stream(stream));
    REQUIRE(!stream->capture, capture_invalidate(stream->capture, STREAM_CAPTURE_UNSUPPORTED));
    EACH_NODE(node, executable->graph) {
        if (node->command.kind != ALLOCATE || !node->command.allocation->resident) continue;
        REQUIRE(executable->auto_free, INVALID_VALUE);
        graph_memory_set_resident(node->command.allocation, false);
    }
    TRY(upload(executable));
    EACH_NODE(node, executable->graph) {
        struct command command = node->command; /* a run of kernels is one entry, so a large graph does not block */
        for (; only_spins(node) && only_spins(node->next); node = node->next)
            command.nanoseconds += node->next->command.nanoseconds;
        TRY(queue_run(stream, &command));
    }
    stream_end_launch(stream);
    return SUCCESS;
}
