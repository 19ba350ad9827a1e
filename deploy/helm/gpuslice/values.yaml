image:
  # Build deploy/Dockerfile, push it, and name it here.
  repository: gpuslice
  # Empty means the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

deviceClass:
  # Install the class `gpuslice.dev`, which matches every GPU that gpuslice offers.
  create: true
  # Convert claims on NVIDIA's DRA classes, gpu.nvidia.com and mig.nvidia.com, in every namespace. While those
  # classes exist, their claims are left to NVIDIA's driver.
  nvidia: false

controller:
  # Run the controller. On Kubernetes 1.35 or later it can be turned off: kube-scheduler then allocates
  # first-fit, with no queues or gangs, and the nodes still enforce slices.
  enabled: true
  # One replica is the leader, and all of them serve the webhook.
  replicas: 2
  # The policy that chooses a GPU: fragmentation, best-fit, spread or first-fit. A class overrides it with
  # the annotation gpuslice.dev/placement.
  placement: fragmentation
  # The policy that orders the workloads of a queue: balanced, fifo, multi-queue or backfill.
  ordering: balanced
  # Under multi-queue, a workload of up to this many GPUs is small.
  smallJobGPUs: 2
  gangs:
    # The node label of a topology level, or a list of them with the widest first, such as
    # [topology.kubernetes.io/zone, example.com/block, example.com/rack]. A gang spans as few domains as
    # possible, and may require or prefer a level.
    topologyLabel: ""
    # A gang that stays only partly bound for this long is evicted. The room of a lost member is reserved
    # for its replacement for the same time.
    timeout: 5m
  pastUse:
    # Idle GPUs go to the queue that has borrowed least for its weight, now and in the past. The past counts
    # half after this long. With 0s, only the present counts.
    halfLife: 7d
  reclaim:
    # How long a workload runs before the GPUs that it borrows can be reclaimed. A GPUQueue may set its own.
    minRunTime: 1m
    # How long a PodDisruptionBudget may delay an eviction before the pod is deleted, or `never`.
    budgetDeadline: 5m
    # The longest grace period of a borrower that is evicted for another queue. With `never`, it keeps its own.
    maxGracePeriod: 5m
    # Evict a borrower for a queue that borrows less for its weight. Without this, weights take effect only
    # as workloads end.
    fairSharing: true
    # How long to wait past an evicted pod's grace period before looking for other room.
    exitTimeout: 30s
  # Move a Deployment's replicas, and pods labelled gpuslice.dev/movable, for a workload that would then fit.
  consolidation: true
  # Other DRA drivers whose devices may share a claim with GPUs. The controller then allocates all of
  # their claims, and no one else may.
  otherDrivers: []
  priorityClassName: ""
  resources:
    requests: {cpu: 100m, memory: 192Mi}
  nodeSelector: {}
  tolerations: []

# The DaemonSet, whose pods each hold a plugin and an agent.
node:
  # The directory that kubelet has as its --root-dir.
  kubeletDirectory: /var/lib/kubelet
  # Where NVIDIA's driver is: / for a host install, /run/nvidia/driver under the GPU Operator,
  # /home/kubernetes/bin/nvidia on GKE.
  driverRoot: /
  priorityClassName: system-node-critical
  # Run only on nodes labelled gpuslice.dev/enabled=true. A node labelled "false" is always left out.
  joinByLabel: false
  # The number or percentage of nodes on which an upgrade starts the new pod beside the old one at a time.
  # With 0 the old pod is stopped first, which needs no spare room on the node, but leaves it without a
  # plugin for some seconds.
  maxSurge: 1
  # Choose nodes that have GPUs. Empty means every Linux node.
  nodeSelector: {}
  tolerations:
  - {key: nvidia.com/gpu, operator: Exists}

plugin:
  # GPU use that no claim allows always raises an event. These settings also evict the pod.
  evict:
    # Evict a pod that bypasses the shim, or holds more memory than its slice.
    escaped: false
    # Evict a pod that uses a GPU to which it has no claim.
    unclaimed: false
  # A node withholds its GPUs if its container runtime gives them all to any CUDA image, with no claim.
  # With true it offers them anyway, and such containers can take the memory and time of every slice.
  allowUnclaimedGPUs: false
  # Under SELinux, the label that lets containers read the shim. Empty leaves its files as they are.
  seLinuxContext: system_u:object_r:container_file_t:s0
  health:
    # How long an unhealthy GPU must have no fault before it returns to service. Each new fault doubles it.
    recoveryTime: 10s
    # Driver errors (Xids) that leave a GPU in service, besides those that programs cause.
    ignoreXids: []
  resources:
    requests: {cpu: 20m, memory: 96Mi}

agent:
  # The longest and the shortest token length, in milliseconds. The token length is the GPU time that a
  # slice may save up, and then use in one turn.
  maxQuota: 50
  minQuota: 20
  # A slice's token length changes once its bursts differ from it by this fraction three times in a row.
  updateRate: 0.5
  # The most GPU time that a slice can owe to others, in milliseconds: from 10 times maxQuota to 600000.
  windowSize: 10000
  # Give the agent no CPU limit: while it is throttled, every GPU process on the node waits.
  # No slice is suspended unless its memory limit, if it has one, leaves 1.5Gi for a trial of the driver.
  resources:
    requests: {cpu: 100m, memory: 64Mi}

metrics:
  # Serve Prometheus metrics, and the usage that `gpuslice top` shows, on port 9400 of each pod.
  enabled: true
  # podMonitor and alerts need the Prometheus Operator. Give them the labels that your Prometheus selects.
  podMonitor:
    enabled: false
    # The scrape interval. Empty means Prometheus' default.
    interval: ""
    labels: {}
  alerts:
    enabled: false
    # The names of alerts to leave out.
    disabled: []
    labels: {}
  # The dashboard is installed as a ConfigMap, for Grafana's sidecar to load.
  dashboard:
    enabled: false
    # Empty means the release's namespace.
    namespace: ""
    # Empty means grafana_dashboard: "1".
    labels: {}

# The history that `gpuslice usage` reads.
usage:
  # How often the controller asks the plugins what is in use, and saves the figures: from 1s to 30s.
  interval: 30s
  # The price of a GPU hour by model, such as {H100: 4.2, L4: 0.6, default: 2}.
  prices: {}

log:
  # The format of the logs: text or json.
  format: text
  # The lowest level that is logged: debug, info, warning or error.
  level: info

# Who may see all that `gpuslice top` shows, as RBAC subjects: [{kind: Group, name: ml-engineers}].
viewers: []

mock:
  # Give every node these mock GPUs instead of real ones, such as "2xA100,2xL4".
  gpus: ""
