{{- if .Values.controller.enabled }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: gpuslice-controller
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "gpuslice.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpuslice-controller
  labels:
    {{- include "gpuslice.labels" . | nindent 4 }}
rules:
# What decides where a pod fits.
- apiGroups: [""]
  resources: [nodes, namespaces, persistentvolumes, persistentvolumeclaims]
  verbs: [list, watch]
- apiGroups: [resource.k8s.io]
  resources: [deviceclasses, devicetaintrules, resourceslices, resourceclaimtemplates]
  verbs: [list, watch]
# The finalizer, then the allocation. Kubernetes 1.36 also asks for `binding`.
- apiGroups: [resource.k8s.io]
  resources: [resourceclaims]
  verbs: [get, list, watch, patch]
- apiGroups: [resource.k8s.io]
  resources: [resourceclaims/status, resourceclaims/binding]
  verbs: [patch]
# Taking an allocation back also drops the device statuses that came with it (1.36).
- apiGroups: [resource.k8s.io]
  resources: [resourceclaims/driver]
  resourceNames: {{ prepend .Values.controller.otherDrivers "gpuslice.dev" | toJson }}
  verbs: ["arbitrary-node:patch"]
# Lifting the gate, and saying why a pod waits.
- apiGroups: [""]
  resources: [pods]
  verbs: [get, list, watch, patch]
- apiGroups: [""]
  resources: [pods/status]
  verbs: [patch]
- apiGroups: [""]
  resources: [events]
  verbs: [create]
# For a pod that was bound to a node where it can never have its GPU.
- apiGroups: [""]
  resources: [pods/eviction]
  verbs: [create]
# Publishing the webhook's certificate.
- apiGroups: [admissionregistration.k8s.io]
  resources: [mutatingwebhookconfigurations]
  resourceNames: [gpuslice]
  verbs: [get, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpuslice-controller
  labels:
    {{- include "gpuslice.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpuslice-controller}
subjects:
- {kind: ServiceAccount, name: gpuslice-controller, namespace: {{ .Release.Namespace | quote }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: gpuslice-controller
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "gpuslice.labels" . | nindent 4 }}
rules:
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  verbs: [create]
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  resourceNames: [gpuslice-controller]
  verbs: [get, patch]
- apiGroups: [""]
  resources: [secrets]
  resourceNames: [gpuslice-webhook]
  verbs: [get, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: gpuslice-controller
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "gpuslice.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: gpuslice-controller}
subjects:
- {kind: ServiceAccount, name: gpuslice-controller, namespace: {{ .Release.Namespace | quote }}}
{{- end }}
