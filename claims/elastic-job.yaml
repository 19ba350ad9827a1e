# Two workers start together, and two more join when there is room. Those two are evicted one at a time when
# another workload needs their GPUs, and the rest run on. The program must cope with that, as it does under
# `torchrun --nnodes=2:4`.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: worker}
spec:
  spec:
    devices:
      requests:
      - name: gpu
        exactly:
          deviceClassName: gpuslice.dev
          capacity: {requests: {memory: 2Gi, compute: "10"}}
---
apiVersion: batch/v1
kind: Job
metadata: {name: elastic}
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4  # the most
  template:
    metadata:
      labels:
        gpuslice.dev/gang-size: "2"  # the least
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 1
      securityContext: {runAsNonRoot: true, runAsUser: 65532, seccompProfile: {type: RuntimeDefault}}
      resourceClaims:
      - {name: gpu, resourceClaimTemplateName: worker}
      containers:
      - name: main
        image: gpuslice:dev  # the sandbox's; any CUDA image will do, unchanged
        command: [sh, -c, python -m gpuslice.selftest.workload info --hold inf; exit 1]
        securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
        resources:
          claims: [{name: gpu}]
