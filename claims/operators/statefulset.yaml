# Two shards of one model, which start together or not at all. Bring your own image.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: statefulset}
spec:
  spec:
    devices:
      requests:
      - name: gpu
        exactly:
          deviceClassName: gpuslice.dev
          capacity: {requests: {memory: 2Gi, compute: "10"}}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: shards}
spec:
  replicas: 2
  podManagementPolicy: Parallel  # the default makes each pod only once the one before is Ready
  selector: {matchLabels: {app: shards}}
  template:
    metadata:
      labels: {app: shards, gpuslice.dev/gang-size: "2"}
    spec:
      securityContext: {runAsNonRoot: true, runAsUser: 65532, seccompProfile: {type: RuntimeDefault}}
      resourceClaims: [{name: gpu, resourceClaimTemplateName: statefulset}]
      containers:
      - name: main
        image: example.com/serve:1
        securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
        resources: {claims: [{name: gpu}]}
