/* Graphs: the memory of their allocation nodes, and their launches.
 *
 * Nodes reuse each other's memory, so only the driver knows what a graph needs, and it takes that at upload or
 * launch. We therefore upload before launching, read what the driver took, and refuse before anything runs. */
#include "shim.h"

static uint64_t reserved(struct gpu *gpu) {
    cuuint64_t value;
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
    DRIVER(cuDeviceGraphMemTrim, gpu->device);
    book_as_is(gpu);
}

/* Refuses, while the graph is being built, a node that could not fit even alone. */
CUresult admit_graph_allocation(struct gpu *gpu, CUdevice device, uint64_t bytes) {
    if (!gpu) return CUDA_SUCCESS;
    if (bytes > slice_total(gpu)) return CUDA_ERROR_OUT_OF_MEMORY;
    LOCKED(&pools_lock);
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
    LOCKED(&pools_lock);
    CUresult result = DRIVER(cuGraphUpload, graph, stream);
    RELAXED;
    for (struct gpu *gpu = gpus; gpu; gpu = gpu->next) {
        if (!gpu->has_graph_memory) continue;
        uint64_t more = less(reserved(gpu), gpu->graph_memory);
        if (!more || charge(gpu, more) || (trim_pools(gpu), charge(gpu, more))) {
            gpu->graph_memory += more;
        } else {
            trim_graph_memory(gpu);
            result = CUDA_ERROR_OUT_OF_MEMORY;
        }
    }
    return result;
}

CUresult cuGraphUpload(CUgraphExec graph, CUstream stream) { return upload_within_slices(graph, legacy(stream)); }

CUresult cuGraphUpload_ptsz(CUgraphExec graph, CUstream stream) { return upload_within_slices(graph, per_thread(stream)); }

/* Most programs' graphs allocate nothing, and are spared the upload. Its other errors are the launch's to report. */
static CUresult check_memory(CUgraphExec graph, CUstream stream) {
    bool allocates = false;
    for (struct gpu *gpu = gpus; gpu; gpu = gpu->next) allocates |= gpu->has_graph_memory;
    if (!allocates || is_capturing(stream)) return CUDA_SUCCESS;
    return upload_within_slices(graph, stream) == CUDA_ERROR_OUT_OF_MEMORY ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec graph, CUstream stream) {
    TRY(check_memory(graph, legacy(stream)));
    return GATED(legacy(stream), graph, DRIVER(cuGraphLaunch, graph, stream));
}

CUresult cuGraphLaunch_ptsz(CUgraphExec graph, CUstream stream) {
    TRY(check_memory(graph, per_thread(stream)));
    return GATED(per_thread(stream), graph, DRIVER(cuGraphLaunch_ptsz, graph, stream));
}

CUresult cuDeviceGraphMemTrim(CUdevice device) {
    TRY(DRIVER(cuDeviceGraphMemTrim, device));
    LOCKED(&pools_lock);
    for (struct gpu *gpu = gpus; gpu; gpu = gpu->next)
        if (gpu->has_graph_memory) book_as_is(gpu);
    return CUDA_SUCCESS;
}
