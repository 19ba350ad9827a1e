# Two ranks that must be near each other, and wait until there is such room. Every cluster has the level
# kubernetes.io/hostname. For a rack or a block, write the node label that the chart lists for it.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: near-rank}
spec:
  spec:
    devices:
      requests:
      - name: gpu
        exactly:
          deviceClassName: gpuslice.dev
          capacity: {requests: {memory: 4Gi, compute: "25"}}
---
apiVersion: batch/v1
kind: Job
metadata: {name: near}
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  podFailurePolicy:
    rules:
    - {action: Ignore, onPodConditions: [{type: DisruptionTarget, status: "True"}]}
  template:
    metadata:
      labels:
        gpuslice.dev/gang-size: "2"
      annotations:
        gpuslice.dev/required-topology: kubernetes.io/hostname  # or preferred-topology, which never waits
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 1
      securityContext: {runAsNonRoot: true, runAsUser: 65532, seccompProfile: {type: RuntimeDefault}}
      resourceClaims:
      - {name: gpu, resourceClaimTemplateName: near-rank}
      containers:
      - name: main
        image: gpuslice:dev  # the sandbox's; any CUDA image will do, unchanged
        command: [sh, -c, python -m gpuslice.selftest.workload info --hold inf; exit 1]
        securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
        resources:
          claims: [{name: gpu}]
