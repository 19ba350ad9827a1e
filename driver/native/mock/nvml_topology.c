/* NVML: where a card sits on PCIe, and what its NVLinks lead to. */
#include "nvml_abi.h"

#include <stdio.h>

enum { SWITCH_BUS = 0xf0, REMOTE_GPU = 0, REMOTE_SWITCH = 2, MOST_LINKS = 36 };
enum { SAME_BOARD = 0, SAME_HOST_BRIDGE = 30, SAME_NUMA_NODE = 40, SAME_SYSTEM = 50 };

struct pci_info {
    char short_address[16];
    unsigned domain, bus, device, device_id, subsystem_id;
    char address[32];
};

static void describe_bus(struct pci_info *info, uint8_t bus) {
    *info = (struct pci_info){.bus = bus, .device_id = 0x10de};
    snprintf(info->short_address, sizeof info->short_address, "0000:%02X:00.0", bus);
    snprintf(info->address, sizeof info->address, "00000000:%02X:00.0", bus);
}

NVML nvmlDeviceGetPciInfo_v3(struct device *device, struct pci_info *info) {
    QUERY(device, info);
    describe_bus(info, facts->bus);
    return NVML_SUCCESS;
}

NVML nvmlDeviceGetNumaNodeId(struct device *device, unsigned *node) {
    QUERY(device, node);
    return NVML_NOT_SUPPORTED; /* it is for GPUs that are NUMA nodes themselves */
}

NVML nvmlDeviceGetMemoryAffinity(struct device *device, unsigned words, unsigned long *nodes, unsigned scope) {
    QUERY(device, nodes && words);
    for (unsigned i = 0; i < words; i++) nodes[i] = i ? 0 : 1ul << facts->numa_node;
    return NVML_SUCCESS;
}

NVML nvmlDeviceGetTopologyCommonAncestor(struct device *device, struct device *other, unsigned *level) {
    QUERY(device, level && nvml_knows(other));
    const struct facts *others = &other->gpu->facts;
    *level = facts->bus == others->bus               ? SAME_BOARD
             : facts->root_bus == others->root_bus   ? SAME_HOST_BRIDGE
             : facts->numa_node == others->numa_node ? SAME_NUMA_NODE
                                                     : SAME_SYSTEM;
    return NVML_SUCCESS;
}

NVML nvmlDeviceGetNvLinkState(struct device *device, unsigned link, unsigned *active) {
    QUERY(device, active && link < MOST_LINKS);
    REQUIRE(facts->nvlinks, NVML_NOT_SUPPORTED);
    REQUIRE((int)link < facts->nvlinks, NVML_INVALID_ARGUMENT);
    *active = !facts->mig_enabled && (facts->nvswitch || facts->nvlink_peer_bus);
    return NVML_SUCCESS;
}

static nvmlReturn check_link(struct device *device, unsigned link) {
    unsigned active;
    return nvmlDeviceGetNvLinkState(device, link, &active) ?: active ? NVML_SUCCESS : NVML_NOT_SUPPORTED;
}

NVML nvmlDeviceGetNvLinkRemoteDeviceType(struct device *device, unsigned link, unsigned *type) {
    QUERY(device, type);
    *type = facts->nvswitch ? REMOTE_SWITCH : REMOTE_GPU;
    return check_link(device, link);
}

NVML nvmlDeviceGetNvLinkRemotePciInfo_v2(struct device *device, unsigned link, struct pci_info *info) {
    QUERY(device, info);
    describe_bus(info, facts->nvswitch ? SWITCH_BUS + (int)link % 4 : facts->nvlink_peer_bus);
    return check_link(device, link);
}
