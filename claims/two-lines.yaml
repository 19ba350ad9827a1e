# A slice with no template: two annotations give the pod 10Gi of memory, and at least a quarter of the GPU's time.
# In a Deployment or a Job they go in the pod template. quarter-gpu.yaml has the full form.
apiVersion: v1
kind: Pod
metadata:
  name: two-lines
  annotations:
    gpuslice.dev/memory: 10Gi
    gpuslice.dev/compute: "25"
spec:
  securityContext: {runAsNonRoot: true, runAsUser: 65532, seccompProfile: {type: RuntimeDefault}}
  containers:
  - name: main
    image: gpuslice:dev  # the sandbox's; any CUDA image will do, unchanged
    command: [python, -m, gpuslice.selftest.workload, info, --hold, inf]
    securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
