# Two Jobs of two pods, which are one gang. Its ranks 0 to 3 get 5%, 10%, 15% and 20% of a GPU. Bring your
# own image.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: jobset}
spec:
  spec:
    devices:
      requests:
      - name: gpu
        exactly:
          deviceClassName: gpuslice.dev
          capacity: {requests: {memory: 2Gi, compute: "10"}}
---
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata: {name: mesh}
spec:
  failurePolicy: {maxRestarts: 3}
  replicatedJobs:
  - name: workers
    replicas: 2
    template:
      spec:
        completions: 2
        parallelism: 2
        template:
          metadata:
            labels: {gpuslice.dev/gang-size: "4"}
            annotations: {gpuslice.dev/rank-weights: "1,2,3,4", gpuslice.dev/total-compute: "50"}
          spec:
            restartPolicy: Never
            securityContext: {runAsNonRoot: true, runAsUser: 65532, seccompProfile: {type: RuntimeDefault}}
            resourceClaims: [{name: gpu, resourceClaimTemplateName: jobset}]
            containers:
            - name: main
              image: example.com/train:1
              securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
              resources: {claims: [{name: gpu}]}
