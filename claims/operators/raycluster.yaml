# A head and two workers start together. The workers that Ray's autoscaler adds follow one at a time, and
# may go again. The size is the head plus minReplicas.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: raycluster}
spec:
  spec:
    devices:
      requests:
      - name: gpu
        exactly:
          deviceClassName: gpuslice.dev
          capacity: {requests: {memory: 2Gi, compute: "10"}}
---
apiVersion: ray.io/v1
kind: RayCluster
metadata: {name: ray}
spec:
  enableInTreeAutoscaling: true
  headGroupSpec:
    template:
      metadata:
        labels: {gpuslice.dev/gang-size: "3"}
      spec:
        securityContext: {runAsNonRoot: true, runAsUser: 65532, seccompProfile: {type: RuntimeDefault}}
        containers:
        - name: ray-head
          image: rayproject/ray:2.49.0-gpu
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
  workerGroupSpecs:
  - groupName: gpu
    replicas: 2
    minReplicas: 2
    maxReplicas: 4
    rayStartParams: {num-gpus: "1"}  # KubeRay does not count claims
    template:
      metadata:
        labels: {gpuslice.dev/gang-size: "3"}
      spec:
        securityContext: {runAsNonRoot: true, runAsUser: 65532, seccompProfile: {type: RuntimeDefault}}
        resourceClaims: [{name: gpu, resourceClaimTemplateName: raycluster}]
        containers:
        - name: ray-worker
          image: rayproject/ray:2.49.0-gpu
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          resources: {claims: [{name: gpu}]}
