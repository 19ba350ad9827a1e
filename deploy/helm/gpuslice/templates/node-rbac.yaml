apiVersion: v1
kind: ServiceAccount
metadata:
  name: gpuslice-node
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "gpuslice.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpuslice-node
  labels:
    {{- include "gpuslice.labels" . | nindent 4 }}
rules:
- apiGroups: [resource.k8s.io]
  resources: [resourceslices]
  verbs: [list, watch, create, update, delete]
# The Node's UID, to make it the slice's owner; and whether its GPUs are drained, or someone else's.
- apiGroups: [""]
  resources: [nodes]
  verbs: [get, list, watch]
# Kubelet passes only a claim's name. Each prepared claim is then watched, by name, for grants.
- apiGroups: [resource.k8s.io]
  resources: [resourceclaims]
  verbs: [get, list, watch]
{{- if .Values.controller.enabled }}
# Answering a grant and reporting, which is all that gpuslice-fence lets it write. Kubernetes 1.36 adds `driver`.
- apiGroups: [resource.k8s.io]
  resources: [resourceclaims/status]
  verbs: [patch]
- apiGroups: [resource.k8s.io]
  resources: [resourceclaims/driver]
  resourceNames: [gpuslice.dev]
  verbs: ["associated-node:patch"]
{{- end }}
# Whether a plugin that is stopping is being removed, and so must first resume what is suspended.
- apiGroups: [apps]
  resources: [daemonsets]
  resourceNames: [gpuslice-node]
  verbs: [get]
# Which claims are in use on the node, and whose process is on a GPU.
- apiGroups: [""]
  resources: [pods]
  verbs: [list, watch]
- apiGroups: [""]
  resources: [events]
  verbs: [create]
{{- if or .Values.plugin.evict.escaped .Values.plugin.evict.unclaimed }}
- apiGroups: [""]
  resources: [pods/eviction]
  verbs: [create]
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpuslice-node
  labels:
    {{- include "gpuslice.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpuslice-node}
subjects:
- {kind: ServiceAccount, name: gpuslice-node, namespace: {{ .Release.Namespace | quote }}}
