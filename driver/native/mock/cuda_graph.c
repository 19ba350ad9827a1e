/* Graphs. Nodes run one after another in the order in which they were added, which every dependency respects. */
#include "driver.h"

struct allocation_parameters {
    struct pool_properties pool;
    void *access;
    size_t access_count, size;
    void *address;
};

struct kernel_node_parameters {
    struct kernel_parameters launch;
    struct function *library_kernel;
};

struct node_parameters {
    enum command_kind kind;
    int reserved[3];
    union {
        struct kernel_node_parameters kernel;
        struct allocation_parameters allocation;
        struct graph *child;
        uintptr_t freed;
    };
};

struct graph *graph_new(void) {
    struct graph *graph = object_new(GRAPH, sizeof *graph);
    graph->last = &graph->first;
    return graph;
}

struct node *graph_add(struct graph *graph, struct command command) {
    struct node *node = *graph->last = object_new(NODE, sizeof *node);
    node->command = command;
    graph->last = &node->next;
    return node;
}

void graph_destroy(struct graph *graph) {
    EACH_NODE(node, graph) {
        if (node->command.kind == CHILD) graph_destroy(node->command.child);
        object_destroy(node);
    }
    object_destroy(graph);
}

struct graph *graph_flatten(struct graph *into, const struct graph *graph) {
    EACH_NODE(node, graph) {
        if (node->command.kind == CHILD) graph_flatten(into, node->command.child);
        else graph_add(into, node->command);
    }
    return into;
}

API(cuGraphCreate, , 10000, struct graph **graph, unsigned flags) {
    ENTER;
    REQUIRE(graph && !flags, INVALID_VALUE);
    *graph = graph_new();
    return SUCCESS;
}

API(cuGraphDestroy, , 10000, struct graph *graph) {
    ENTER;
    REQUIRE(object_is(graph, GRAPH), INVALID_VALUE);
    graph_destroy(graph);
    return SUCCESS;
}

static CUresult node_command(struct node_parameters *parameters, struct command *command) {
    *command = (struct command){.kind = parameters->kind};
    switch (parameters->kind) {
    case EMPTY: return SUCCESS;
    case KERNEL: {
        /* From CUDA 12 on, a CUkernel may be given in a field of its own. */
        struct kernel_parameters kernel = parameters->kernel.launch;
        kernel.function = kernel.function ?: parameters->kernel.library_kernel;
        return kernel_command(&kernel, context_on(-1), command);
    }
    case CHILD:
        REQUIRE(object_is(parameters->child, GRAPH), INVALID_VALUE);
        command->child = graph_flatten(graph_new(), parameters->child);
        return SUCCESS;
    case ALLOCATE: {
        int ordinal;
        TRY(location_ordinal(parameters->allocation.pool.location, &ordinal));
        TRY(graph_memory_new(ordinal, parameters->allocation.size, &command->allocation));
        parameters->allocation.address = command->allocation->address;
        return SUCCESS;
    }
    case RELEASE:
        command->allocation = allocation_at(parameters->freed);
        return command->allocation && command->allocation->source == GRAPH_OWNED ? SUCCESS : INVALID_VALUE;
    default: return NOT_SUPPORTED;
    }
}

static CUresult add_node(struct node **node, struct graph *graph, struct node_parameters *parameters) {
    ENTER;
    struct command command;
    REQUIRE(node && object_is(graph, GRAPH) && parameters, INVALID_VALUE);
    TRY(node_command(parameters, &command));
    *node = graph_add(graph, command);
    return SUCCESS;
}

#define NEW_NODE struct node **node, struct graph *graph, struct node **after

API(cuGraphAddNode, , 12020, NEW_NODE, size_t count, struct node_parameters *parameters) {
    return add_node(node, graph, parameters);
}

API(cuGraphAddNode, _v2, 12030, NEW_NODE, void *edges, size_t count, struct node_parameters *parameters) {
    return add_node(node, graph, parameters);
}

API(cuGraphAddNode, _v3, 13040, NEW_NODE, void *edges, size_t count, struct node_parameters *parameters) {
    return add_node(node, graph, parameters);
}

API(cuGraphAddKernelNode, _v2, 12000, NEW_NODE, size_t count, const struct kernel_node_parameters *kernel) {
    REQUIRE(kernel, INVALID_VALUE);
    return add_node(node, graph, &(struct node_parameters){KERNEL, .kernel = *kernel});
}

API(cuGraphAddKernelNode, , 10000, NEW_NODE, size_t count, const struct kernel_parameters *kernel) {
    REQUIRE(kernel, INVALID_VALUE);
    return add_node(node, graph, &(struct node_parameters){KERNEL, .kernel.launch = *kernel});
}

API(cuGraphAddEmptyNode, , 10000, NEW_NODE, size_t count) {
    return add_node(node, graph, &(struct node_parameters){.kind = EMPTY});
}

API(cuGraphAddChildGraphNode, , 10000, NEW_NODE, size_t count, struct graph *child) {
    return add_node(node, graph, &(struct node_parameters){CHILD, .child = child});
}

API(cuGraphAddMemAllocNode, , 11040, NEW_NODE, size_t count, struct allocation_parameters *allocation) {
    REQUIRE(allocation, INVALID_VALUE);
    struct node_parameters parameters = {ALLOCATE, .allocation = *allocation};
    TRY(add_node(node, graph, &parameters));
    allocation->address = parameters.allocation.address;
    return SUCCESS;
}

API(cuGraphAddMemFreeNode, , 11040, NEW_NODE, size_t count, uintptr_t address) {
    return add_node(node, graph, &(struct node_parameters){RELEASE, .freed = address});
}

API(cuGraphGetNodes, , 10000, struct graph *graph, struct node **nodes, size_t *count) {
    ENTER;
    REQUIRE(object_is(graph, GRAPH) && count, INVALID_VALUE);
    size_t room = nodes ? *count : SIZE_MAX;
    *count = 0;
    EACH_NODE(node, graph) {
        if (*count == room) break;
        if (nodes) nodes[*count] = node;
        ++*count;
    }
    return SUCCESS;
}

#define ENTER_NODE(node, output, wanted) \
    ENTER; \
    REQUIRE(object_is(node, NODE) && (output) && node->command.kind == (wanted), INVALID_VALUE)

API(cuGraphNodeGetType, , 10000, struct node *node, enum command_kind *kind) {
    ENTER;
    REQUIRE(object_is(node, NODE) && kind, INVALID_VALUE);
    *kind = node->command.kind;
    return SUCCESS;
}

API(cuGraphChildGraphNodeGetGraph, , 10000, struct node *node, struct graph **graph) {
    ENTER_NODE(node, graph, CHILD);
    *graph = node->command.child;
    return SUCCESS;
}

API(cuGraphMemAllocNodeGetParams, , 11040, struct node *node, struct allocation_parameters *parameters) {
    ENTER_NODE(node, parameters, ALLOCATE);
    const struct allocation *allocation = node->command.allocation;
    *parameters = (struct allocation_parameters){.pool = {1, .location = {ON_DEVICE, allocation->ordinal}},
                                                 .size = allocation->size, .address = allocation->address};
    return SUCCESS;
}

API(cuGraphMemFreeNodeGetParams, , 11040, struct node *node, void **address) {
    ENTER_NODE(node, address, RELEASE);
    *address = node->command.allocation->address;
    return SUCCESS;
}
