# A launcher with no GPU, and two workers, which start together. Bring your own image.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: mpijob}
spec:
  spec:
    devices:
      requests:
      - name: gpu
        exactly:
          deviceClassName: gpuslice.dev
          capacity: {requests: {memory: 2Gi, compute: "10"}}
---
apiVersion: kubeflow.org/v2beta1
kind: MPIJob
metadata: {name: pi}
spec:
  slotsPerWorker: 1
  sshAuthMountPath: /home/mpiuser/.ssh
  mpiReplicaSpecs:
    Launcher:
      replicas: 1
      template:
        metadata:
          labels: {gpuslice.dev/gang-size: "3"}
        spec:
          securityContext: {runAsNonRoot: true, runAsUser: 65532, seccompProfile: {type: RuntimeDefault}}
          containers:
          - name: launcher
            image: example.com/train:1
            command: [mpirun, -np, '2', ./pi]
            securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
    Worker:
      replicas: 2
      template:
        metadata:
          labels: {gpuslice.dev/gang-size: "3"}
        spec:
          securityContext: {runAsNonRoot: true, runAsUser: 65532, seccompProfile: {type: RuntimeDefault}}
          resourceClaims: [{name: gpu, resourceClaimTemplateName: mpijob}]
          containers:
          - name: worker
            image: example.com/train:1
            securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
            resources: {claims: [{name: gpu}]}
