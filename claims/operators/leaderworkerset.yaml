# Two groups of a leader and a worker. Each group is a gang, whose size is the group's. Bring your own
# image.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: leaderworkerset}
spec:
  spec:
    devices:
      requests:
      - name: gpu
        exactly:
          deviceClassName: gpuslice.dev
          capacity: {requests: {memory: 2Gi, compute: "10"}}
---
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata: {name: serve}
spec:
  replicas: 2
  leaderWorkerTemplate:
    size: 2
    workerTemplate:  # with no leaderTemplate, this is the leader's too
      metadata:
        labels: {gpuslice.dev/gang-size: "2"}
      spec:
        securityContext: {runAsNonRoot: true, runAsUser: 65532, seccompProfile: {type: RuntimeDefault}}
        resourceClaims: [{name: gpu, resourceClaimTemplateName: leaderworkerset}]
        containers:
        - name: main
          image: example.com/serve:1
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          resources: {claims: [{name: gpu}]}
