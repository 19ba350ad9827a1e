"""Lists the names that users write in manifests. All of them are public, and none may change."""

DRIVER = "gpuslice.dev"
CONFIG_API_VERSION = f"{DRIVER}/v1alpha1"

# Capacities of a GPU.
MEMORY = "memory"
COMPUTE = "compute"

# On a pod, as a scheduling gate: it stays until the controller has allocated its claims.
GATE = f"{DRIVER}/allocation"
# On a DeviceClass, as a label: "true" or "false" says outright whether the controller allocates it.
MANAGED = f"{DRIVER}/managed"
# On a DeviceClass, as an annotation: the placement policy for its claims.
PLACEMENT = f"{DRIVER}/placement"
# On a Node, as a label: "false" keeps gpuslice off it, and "true" lets it on if nodes join by label.
ENABLED = f"{DRIVER}/enabled"
# On a pod, as a label or an annotation.
QUEUE = f"{DRIVER}/queue"
PREEMPTIBLE = f"{DRIVER}/preemptible"
MOVABLE = f"{DRIVER}/movable"
GANG = f"{DRIVER}/gang"
GANG_SIZE = f"{DRIVER}/gang-size"
GANG_MIN_SIZE = f"{DRIVER}/gang-min-size"
GANG_SCOPE = f"{DRIVER}/gang-scope"
RUNTIME = f"{DRIVER}/runtime"
FLOPS = f"{DRIVER}/flops"
RANK_WEIGHTS = f"{DRIVER}/rank-weights"
FIRST_RANK = f"{DRIVER}/first-rank"
TOTAL_COMPUTE = f"{DRIVER}/total-compute"
TOTAL_CPU = f"{DRIVER}/total-cpu"
REBALANCE = f"{DRIVER}/rebalance"
# On a gang's pods: a topology level, by its node label.
REQUIRED_TOPOLOGY = f"{DRIVER}/required-topology"
PREFERRED_TOPOLOGY = f"{DRIVER}/preferred-topology"
# On a pod, as annotations that ask for a slice with no template.
SLICE_MEMORY = f"{DRIVER}/memory"
SLICE_COMPUTE = f"{DRIVER}/compute"
SLICE_COMPUTE_LIMIT = f"{DRIVER}/compute-limit"
SLICE_CLASS = f"{DRIVER}/class"
SLICE_CONTAINER = f"{DRIVER}/container"
# On a ResourceClaim or a pod, as an annotation.
RESIZE = f"{DRIVER}/resize"
SUSPEND = f"{DRIVER}/suspend"
# On a rank, as an annotation that the controller writes: what became of the last rebalancing.
REBALANCED = f"{DRIVER}/rebalanced"
# On a waiting pod, as annotations that the controller writes.
PLACE_IN_LINE = f"{DRIVER}/place-in-line"
EXPECTED_START = f"{DRIVER}/expected-start"
# On a Job's pod that is being evicted, as annotations: why its Job no longer counts it, and whether the pod
# that replaces it must wait until it has ended.
RELEASED = f"{DRIVER}/released-from-job"
DELAYS_SUCCESSOR = f"{DRIVER}/delays-successor"
# On a pod, as a condition: the controller has cut its grace period, which the node's plugin then enforces.
MAX_RUN_TIME_NEAR = f"{DRIVER}/MaxRunTimeNear"
GRACE_PERIOD_CUT = f"{DRIVER}/GracePeriodCut"
# On a namespace: the label "true" has its pods converted, and the annotation gives them their GPUs' memory.
CONVERT = f"{DRIVER}/convert"
GPU_MEMORY = f"{DRIVER}/gpu-memory"
# On a converted pod and its templates, as a label; and on the pod as an annotation, with what it asked for.
CONVERTED = f"{DRIVER}/converted"

# Kubernetes' own.
PCIE_ROOT = "resource.kubernetes.io/pcieRoot"
PCI_BUS_ID = "resource.kubernetes.io/pciBusID"
NUMA_NODE = "resource.kubernetes.io/numaNode"
CLAIM_FINALIZER = "resource.kubernetes.io/delete-protection"
JOB_FINALIZER = "batch.kubernetes.io/job-tracking"
