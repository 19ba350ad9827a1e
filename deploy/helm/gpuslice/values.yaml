image:
  # Build deploy/Dockerfile, push it, and name it here.
  repository: gpuslice
  # Empty means the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

deviceClass:
  # Install the class `gpuslice.dev`, which matches every GPU of ours.
  create: true

controller:
  # Without it (Kubernetes 1.35 or later) kube-scheduler allocates first-fit, and nodes still enforce.
  enabled: true
  # One leads; all serve the webhook.
  replicas: 2
  # fragmentation, best-fit, spread or first-fit. A class overrides it with the annotation
  # gpuslice.dev/placement.
  placement: fragmentation
  # Who goes next within a queue: balanced, fifo, multi-queue or backfill.
  ordering: balanced
  # The most GPUs that multi-queue calls a small job.
  smallJobGPUs: 2
  gangs:
    # A node label, such as topology.kubernetes.io/zone. A gang keeps to as few of its values as it can.
    topologyLabel: ""
    # A gang that is partly bound for this long is evicted whole. A lost member's place is kept as long.
    timeout: 5m
  reclaim:
    # How long borrowed work runs before it can be evicted. A GPUQueue may set its own.
    minRunTime: 1m
    # How long a PodDisruptionBudget may delay an eviction, after which the pod is deleted. Empty is for ever.
    budgetDeadline: ""
    # How long after its grace period an evicted pod is still waited for, before other room is sought.
    exitTimeout: 30s
  # Other DRA drivers whose devices may share a claim with ours. The controller then allocates all of
  # their claims, and no one else may.
  otherDrivers: []
  priorityClassName: ""
  resources:
    requests: {cpu: 100m, memory: 192Mi}
  nodeSelector: {}
  tolerations: []

# The DaemonSet, whose pods each hold a plugin and an agent.
node:
  # Kubelet's --root-dir.
  kubeletDirectory: /var/lib/kubelet
  # Where NVIDIA's driver is: / for a host install, /run/nvidia/driver under the GPU Operator,
  # /home/kubernetes/bin/nvidia on GKE.
  driverRoot: /
  priorityClassName: system-node-critical
  # Run only on nodes labelled gpuslice.dev/enabled=true. The label's value "false" always keeps us off.
  joinByLabel: false
  # On how many nodes at once, or what percent, an upgrade starts the new pod beside the old. With 0 it stops
  # the old pod first, which needs no spare room on the node, but leaves it without a plugin for some seconds.
  maxSurge: 1
  # Choose nodes that have GPUs. Empty means every Linux node.
  nodeSelector: {}
  tolerations:
  - {key: nvidia.com/gpu, operator: Exists}

plugin:
  # GPU use that no claim allows always gets an event. These also evict the pod.
  evict:
    # It got round the shim, or holds more memory than its slice.
    escaped: false
    # It uses a GPU to which it has no claim.
    unclaimed: false
  # A node withholds its GPUs if its container runtime gives them all to any CUDA image, with no claim.
  # With true it offers them anyway, and such containers can take the memory and time of every slice.
  allowUnclaimedGPUs: false
  # Under SELinux, the label that lets containers read the shim. Empty leaves its files as they are.
  seLinuxContext: system_u:object_r:container_file_t:s0
  health:
    # How long a sick GPU must be well before it returns. Each relapse doubles it.
    recoveryTime: 10s
    # Driver errors (Xids) that leave a GPU in service, besides those that programs cause.
    ignoreXids: []
  resources:
    requests: {cpu: 20m, memory: 96Mi}

agent:
  # The longest and the shortest token (the GPU time that a slice may save up), in milliseconds.
  maxQuota: 50
  minQuota: 20
  # By what fraction a slice's bursts must differ from its token, three times in a row, to change it.
  updateRate: 0.5
  # The most that a slice can owe its neighbours, in milliseconds: from 10 times maxQuota to 600000.
  windowSize: 10000
  # Give it no CPU limit: while it is throttled, its clients wait.
  resources:
    requests: {cpu: 100m, memory: 64Mi}

metrics:
  # Serve Prometheus metrics, and the use that `gpuslice top` shows, on port 9400 of each pod.
  enabled: true
  # These two need the Prometheus Operator. Give them the labels by which your Prometheus selects them.
  podMonitor:
    enabled: false
    # Empty means Prometheus' own.
    interval: ""
    labels: {}
  alerts:
    enabled: false
    # The names of alerts to leave out.
    disabled: []
    labels: {}
  # A ConfigMap for Grafana's sidecar.
  dashboard:
    enabled: false
    # Empty means the release's.
    namespace: ""
    # Empty means grafana_dashboard: "1".
    labels: {}

log:
  # text or json.
  format: text
  # debug, info, warning or error.
  level: info

# Who may see all that `gpuslice top` shows, as RBAC subjects: [{kind: Group, name: ml-engineers}].
viewers: []

mock:
  # Simulated GPUs for every node, in place of real ones, such as "2xA100,2xL4".
  gpus: ""
