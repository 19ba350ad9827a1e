image:
  # Build deploy/Dockerfile, push it, and name it here.
  repository: gpuslice
  # Empty means the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

deviceClass:
  # Install the class `gpuslice.dev`, which matches every GPU of ours.
  create: true

controller:
  # Without it (Kubernetes 1.35 or later) kube-scheduler allocates first-fit, and nodes still enforce.
  enabled: true
  # One leads; all serve the webhook.
  replicas: 2
  # fragmentation, best-fit, spread or first-fit. A class overrides it with the annotation
  # gpuslice.dev/placement.
  placement: fragmentation
  # Other DRA drivers whose devices may share a claim with ours. The controller then allocates all of
  # their claims, and the fence covers them.
  otherDrivers: []
  resources:
    requests: {cpu: 100m, memory: 192Mi}
  nodeSelector: {}
  tolerations: []
