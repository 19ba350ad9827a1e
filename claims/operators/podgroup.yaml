# Kubernetes' own PodGroup makes the gang, with no label of ours. It needs the feature gate GenericWorkload.
# On Kubernetes 1.36, write v1alpha2 for v1beta1. Bring your own image.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: podgroup}
spec:
  spec:
    devices:
      requests:
      - name: gpu
        exactly:
          deviceClassName: gpuslice.dev
          capacity: {requests: {memory: 2Gi, compute: "10"}}
---
apiVersion: scheduling.k8s.io/v1beta1
kind: PodGroup
metadata: {name: pair}
spec:
  schedulingPolicy:
    gang: {minCount: 2}
---
apiVersion: batch/v1
kind: Job
metadata: {name: pair}
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  template:
    spec:
      schedulingGroup: {podGroupName: pair}
      restartPolicy: Never
      securityContext: {runAsNonRoot: true, runAsUser: 65532, seccompProfile: {type: RuntimeDefault}}
      resourceClaims: [{name: gpu, resourceClaimTemplateName: podgroup}]
      containers:
      - name: main
        image: example.com/train:1
        securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
        resources: {claims: [{name: gpu}]}
