# A StatefulSet that Kueue admits. Kueue marks its pods as a group, but they are no gang: each gets its
# slice as it comes. Bring your own image and LocalQueue.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: kueue-statefulset}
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
metadata:
  name: replicas
  labels: {kueue.x-k8s.io/queue-name: team}
spec:
  replicas: 2
  selector: {matchLabels: {app: replicas}}
  template:
    metadata:
      labels: {app: replicas}
    spec:
      securityContext: {runAsNonRoot: true, runAsUser: 65532, seccompProfile: {type: RuntimeDefault}}
      resourceClaims: [{name: gpu, resourceClaimTemplateName: kueue-statefulset}]
      containers:
      - name: main
        image: example.com/serve:1
        securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
        resources: {claims: [{name: gpu}]}
