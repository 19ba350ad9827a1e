# With no master, the workers are ranks 0 and 1, and get 5% and 15% of a GPU. Bring your own image.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: pytorchjob-no-master}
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
metadata: {name: bert}
spec:
  elasticPolicy: {rdzvBackend: c10d, minReplicas: 2, maxReplicas: 2}
  pytorchReplicaSpecs:
    Worker:
      replicas: 2
      template:
        metadata:
          annotations: {gpuslice.dev/rank-weights: "1,3", gpuslice.dev/total-compute: "20"}
        spec:
          securityContext: {runAsNonRoot: true, runAsUser: 65532, seccompProfile: {type: RuntimeDefault}}
          resourceClaims: [{name: gpu, resourceClaimTemplateName: pytorchjob-no-master}]
          containers:
          - name: pytorch
            image: example.com/train:1
            securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
            resources: {claims: [{name: gpu}]}
