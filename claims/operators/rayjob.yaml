# A RayJob with two replicas of two hosts. Only the workers have a size, which is numOfHosts, so each
# replica is a gang. It needs KubeRay's feature gate RayMultiHostIndexing. Bring an image with your
# train.py.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: rayjob}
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
kind: RayJob
metadata: {name: sweep}
spec:
  entrypoint: python train.py
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    headGroupSpec:
      template:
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
      maxReplicas: 2
      numOfHosts: 2
      rayStartParams: {num-gpus: "1"}  # KubeRay does not count claims
      template:
        metadata:
          labels: {gpuslice.dev/gang-size: "2"}
        spec:
          securityContext: {runAsNonRoot: true, runAsUser: 65532, seccompProfile: {type: RuntimeDefault}}
          resourceClaims: [{name: gpu, resourceClaimTemplateName: rayjob}]
          containers:
          - name: ray-worker
            image: rayproject/ray:2.49.0-gpu
            securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
            resources: {claims: [{name: gpu}]}
