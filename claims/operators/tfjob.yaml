# A parameter server with no GPU, and two workers, which start together. JAXJob, XGBoostJob and PaddleJob
# are labelled in the same way. Bring your own image.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: tfjob}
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
kind: TFJob
metadata: {name: wide}
spec:
  tfReplicaSpecs:
    PS:
      replicas: 1
      template:
        metadata:
          labels: {gpuslice.dev/gang-size: "3"}
        spec:
          securityContext: {runAsNonRoot: true, runAsUser: 65532, seccompProfile: {type: RuntimeDefault}}
          containers:
          - name: tensorflow
            image: example.com/train:1
            securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
    Worker:
      replicas: 2
      template:
        metadata:
          labels: {gpuslice.dev/gang-size: "3"}
        spec:
          securityContext: {runAsNonRoot: true, runAsUser: 65532, seccompProfile: {type: RuntimeDefault}}
          resourceClaims: [{name: gpu, resourceClaimTemplateName: tfjob}]
          containers:
          - name: tensorflow
            image: example.com/train:1
            securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
            resources: {claims: [{name: gpu}]}
