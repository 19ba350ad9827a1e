/* Graphs: the memory of their executables and of their allocation nodes, and their launches.
 *
 * Nodes reuse each other's memory, so only the driver knows what a graph needs, and it takes that at upload or
 * launch. We therefore upload before launching, read what the driver took, and refuse before anything runs. */
#include <stdlib.h>

#include "shim.h"

static uint64_t reserved(struct gpu *gpu) {
    cuuint64_t value;
    RELAXED;
    CUresult result = DRIVER(cuDeviceGetGraphMemAttribute, gpu->device, CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT, &value);
    return result == CUDA_SUCCESS ? value : gpu->graph_memory;
}

static void book_as_is(struct gpu *gpu) {
    uint64_t now = reserved(gpu);
    if (now > gpu->graph_memory) overcharge(gpu, now - gpu->graph_memory);
    refund(gpu, less(gpu->graph_memory, now));
    gpu->graph_memory = now;
}

void trim_graph_memory(struct gpu *gpu) {
    if (!gpu->has_graph_memory) return;
    LOCKED(&gpu->pools_lock);
    RELAXED;
    DRIVER(cuDeviceGraphMemTrim, gpu->device);
    book_as_is(gpu);
}

/* Refuses, while the graph is being built, a node that could not fit even alone. */
CUresult admit_graph_allocation(struct gpu *gpu, CUdevice device, uint64_t bytes) {
    if (!gpu) return CUDA_SUCCESS;
    if (bytes > slice_total(gpu)) return CUDA_ERROR_OUT_OF_MEMORY;
    gpu->device = device;
    gpu->has_graph_memory = true;
    return CUDA_SUCCESS;
}

static CUresult admit_node(CUmemLocation location, uint64_t bytes) {
    CUdevice device;
    struct gpu *gpu;
    TRY(gpu_at(location, &device, &gpu));
    return admit_graph_allocation(gpu, device, bytes);
}

static CUresult admit_any_node(const CUgraphNodeParams *node) {
    if (!node || node->type != CU_GRAPH_NODE_TYPE_MEM_ALLOC) return CUDA_SUCCESS;
    return admit_node(node->alloc.poolProps.location, node->alloc.bytesize);
}

CUresult cuGraphAddMemAllocNode(CUgraphNode *made, CUgraph graph, const CUgraphNode *after, size_t count,
                                CUDA_MEM_ALLOC_NODE_PARAMS *node) {
    if (node) TRY(admit_node(node->poolProps.location, node->bytesize));
    return DRIVER(cuGraphAddMemAllocNode, made, graph, after, count, node);
}

CUresult cuGraphAddNode(CUgraphNode *made, CUgraph graph, const CUgraphNode *after, size_t count,
                        CUgraphNodeParams *node) {
    TRY(admit_any_node(node));
    return DRIVER(cuGraphAddNode, made, graph, after, count, node);
}

CUresult cuGraphAddNode_v2(CUgraphNode *made, CUgraph graph, const CUgraphNode *after, const CUgraphEdgeData *edges,
                           size_t count, CUgraphNodeParams *node) {
    TRY(admit_any_node(node));
    return DRIVER(cuGraphAddNode_v2, made, graph, after, edges, count, node);
}

CUresult cuGraphAddNode_v3(CUgraphNode *made, CUgraph graph, const CUgraphNode *after, const CUgraphEdgeData *edges,
                           size_t count, CUgraphNodeParams *node) {
    TRY(admit_any_node(node));
    return DRIVER(cuGraphAddNode_v3, made, graph, after, edges, count, node);
}

static CUresult upload_within_slices(CUgraphExec graph, CUstream stream) {
    struct context *context;
    TRY(context_of(stream, &context));
    show_loading(context->gpu, +1);
    CUresult result = PATIENTLY(context->gpu, 0, DRIVER(cuGraphUpload, graph, stream));
    for (struct gpu *gpu = gpus; gpu; gpu = gpu->next) {
        /* A graph may allocate on other GPUs too. Their locks are taken only if it has. */
        if (!gpu->has_graph_memory || reserved(gpu) <= gpu->graph_memory) continue;
        LOCKED(&gpu->pools_lock);
        uint64_t more = less(reserved(gpu), gpu->graph_memory);
        if (!more || charge(gpu, more) || (trim_pools(gpu), charge(gpu, more))) {
            gpu->graph_memory += more;
        } else {
            trim_graph_memory(gpu);
            result = CUDA_ERROR_OUT_OF_MEMORY;
        }
    }
    show_loading(context->gpu, -1);
    return result;
}

CUresult cuGraphUpload(CUgraphExec graph, CUstream stream) { return upload_within_slices(graph, legacy(stream)); }

CUresult cuGraphUpload_ptsz(CUgraphExec graph, CUstream stream) { return upload_within_slices(graph, per_thread(stream)); }

/* Most graphs allocate nothing, and are spared the upload. Its other errors are the launch's to report. */
static CUresult check_memory(CUgraphExec graph, CUstream stream) {
    bool allocates = false;
    for (struct gpu *gpu = gpus; gpu; gpu = gpu->next) allocates |= gpu->has_graph_memory;
    if (!allocates || is_remembered(PLAIN_GRAPH, (uint64_t)graph) || is_capturing(stream)) return CUDA_SUCCESS;
    return upload_within_slices(graph, stream) == CUDA_ERROR_OUT_OF_MEMORY ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_SUCCESS;
}

#define LAUNCH(stream, call) check_memory(graph, stream) ?: GATED(stream, ((struct job){graph, 0, false}), call)

TWINS(LAUNCH, cuGraphLaunch, _ptsz, stream, (CUgraphExec graph, CUstream stream), (graph, stream))

CUresult cuDeviceGraphMemTrim(CUdevice device) {
    struct gpu *gpu;
    TRY(DRIVER(cuDeviceGraphMemTrim, device));
    TRY(gpu_of_device(device, &gpu));
    if (!gpu || !gpu->has_graph_memory) return CUDA_SUCCESS;
    LOCKED(&gpu->pools_lock);
    book_as_is(gpu);
    return CUDA_SUCCESS;
}

/* Whether it has no allocation node, and no child graph that could have one. An update cannot add either. */
static bool is_plain(CUgraph graph) {
    size_t count = 0;
    if (DRIVER(cuGraphGetNodes, graph, NULL, &count) != CUDA_SUCCESS) return false;
    CUgraphNode *nodes = calloc(count + 1, sizeof *nodes);
    bool plain = nodes && (!count || DRIVER(cuGraphGetNodes, graph, nodes, &count) == CUDA_SUCCESS);
    for (size_t i = 0; plain && i < count; i++) {
        CUgraphNodeType type;
        plain = DRIVER(cuGraphNodeGetType, nodes[i], &type) == CUDA_SUCCESS && type != CU_GRAPH_NODE_TYPE_MEM_ALLOC &&
                type != CU_GRAPH_NODE_TYPE_GRAPH;
    }
    free(nodes);
    return plain;
}

static CUresult instantiated(CUresult result, CUgraphExec *made, CUgraph graph) {
    if (result != CUDA_SUCCESS || !gpus) return result;
    settle(take(PLAIN_GRAPH, (uint64_t)*made), CUDA_SUCCESS); /* One that went with its context had this handle. */
    if (is_plain(graph)) remember((struct block){.space = PLAIN_GRAPH, .key = (uint64_t)*made});
    return result;
}

static size_t stack_size(void) {
    size_t size = 0;
    DRIVER(cuCtxGetLimit, &size, CU_LIMIT_STACK_SIZE);
    return size;
}

static void undo_instantiation(CUgraphExec made, size_t stack) {
    DRIVER(cuGraphExecDestroy, made);
    if (stack && stack_size() > stack) DRIVER(cuCtxSetLimit, CU_LIMIT_STACK_SIZE, stack);
}

/* An executable graph takes memory for its nodes, loads their kernels and may grow the stack for them. */
#define INSTANTIATE(symbol, ...)                                                                              \
    size_t stack = gpus ? stack_size() : 0;                                                                   \
    return instantiated(LOAD(DRIVER(symbol, made, graph, __VA_ARGS__), undo_instantiation(*made, stack)), made, graph)

CUresult cuGraphInstantiate(CUgraphExec *made, CUgraph graph, CUgraphNode *culprit, char *log, size_t room) {
    INSTANTIATE(cuGraphInstantiate, culprit, log, room);
}

CUresult cuGraphInstantiate_v2(CUgraphExec *made, CUgraph graph, CUgraphNode *culprit, char *log, size_t room) {
    INSTANTIATE(cuGraphInstantiate_v2, culprit, log, room);
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *made, CUgraph graph, unsigned long long flags) {
    INSTANTIATE(cuGraphInstantiateWithFlags, flags);
}

CUresult cuGraphInstantiateWithParams(CUgraphExec *made, CUgraph graph, CUDA_GRAPH_INSTANTIATE_PARAMS *how) {
    INSTANTIATE(cuGraphInstantiateWithParams, how);
}

CUresult cuGraphInstantiateWithParams_ptsz(CUgraphExec *made, CUgraph graph, CUDA_GRAPH_INSTANTIATE_PARAMS *how) {
    INSTANTIATE(cuGraphInstantiateWithParams_ptsz, how);
}

CUresult cuGraphExecDestroy(CUgraphExec graph) {
    struct block *plain = take(PLAIN_GRAPH, (uint64_t)graph);
    CUresult result = UNLOAD(DRIVER(cuGraphExecDestroy, graph));
    settle(plain, result);
    return result;
}
