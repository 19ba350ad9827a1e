# A TrainJob of Kubeflow Trainer v2, whose two nodes are a gang. The initializer ends before they are made,
# so it is no member. Bring your own images.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: trainjob}
spec:
  spec:
    devices:
      requests:
      - name: gpu
        exactly:
          deviceClassName: gpuslice.dev
          capacity: {requests: {memory: 2Gi, compute: "10"}}
---
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainingRuntime
metadata:
  name: two-slices
  labels: {trainer.kubeflow.org/framework: torch}
spec:
  mlPolicy: {numNodes: 2, torch: {}}
  template:
    spec:
      replicatedJobs:
      - name: dataset-initializer
        template:
          metadata:
            labels: {trainer.kubeflow.org/trainjob-ancestor-step: dataset-initializer}
          spec:
            template:
              spec:
                restartPolicy: Never
                securityContext: {runAsNonRoot: true, runAsUser: 65532, seccompProfile: {type: RuntimeDefault}}
                containers:
                - name: dataset-initializer
                  image: example.com/fetch:1
                  securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
      - name: node
        dependsOn: [{name: dataset-initializer, status: Complete}]
        template:
          metadata:
            labels: {trainer.kubeflow.org/trainjob-ancestor-step: trainer}
          spec:
            template:
              metadata:
                labels: {gpuslice.dev/gang-size: "2"}
              spec:
                restartPolicy: Never
                securityContext: {runAsNonRoot: true, runAsUser: 65532, seccompProfile: {type: RuntimeDefault}}
                resourceClaims: [{name: gpu, resourceClaimTemplateName: trainjob}]
                containers:
                - name: node
                  image: example.com/train:1
                  securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
                  resources: {claims: [{name: gpu}]}
---
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata: {name: tune}
spec:
  runtimeRef: {kind: TrainingRuntime, name: two-slices}
  trainer:
    numProcPerNode: 1  # Trainer does not count claims, and would start one for each CPU
