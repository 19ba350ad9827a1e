# A master and two workers, which are ranks 0 to 2 and get 15%, 10% and 5% of a GPU. With rank-weights, the
# gang has one member for each weight. Bring your own image.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: pytorchjob}
spec:
  spec:
    devices:
      requests:
      - name: gpu
        exactly:
          deviceClassName: gpuslice.dev
          capacity: {requests: {memory: 2Gi, compute: "10"}}
---
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata: {name: mnist}
spec:
  pytorchReplicaSpecs:
    Master:
      replicas: 1
      template:
        metadata:
          annotations: {gpuslice.dev/rank-weights: "3,2,1", gpuslice.dev/total-compute: "30"}
        spec:
          securityContext: {runAsNonRoot: true, runAsUser: 65532, seccompProfile: {type: RuntimeDefault}}
          resourceClaims: [{name: gpu, resourceClaimTemplateName: pytorchjob}]
          containers:
          - name: pytorch
            image: example.com/train:1
            securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
            resources: {claims: [{name: gpu}]}
    Worker:
      replicas: 2
      template:
        metadata:
          annotations: {gpuslice.dev/rank-weights: "3,2,1", gpuslice.dev/total-compute: "30"}
        spec:
          securityContext: {runAsNonRoot: true, runAsUser: 65532, seccompProfile: {type: RuntimeDefault}}
          resourceClaims: [{name: gpu, resourceClaimTemplateName: pytorchjob}]
          containers:
          - name: pytorch
            image: example.com/train:1
            securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
            resources: {claims: [{name: gpu}]}
