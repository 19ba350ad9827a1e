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
- apiGroups: [storage.k8s.io]
  resources: [storageclasses, csidrivers, csinodes, csistoragecapacities]
  verbs: [list, watch]
- apiGroups: [resource.k8s.io]
  resources: [deviceclasses, devicetaintrules, resourceslices, resourceclaimtemplates]
  verbs: [list, watch]
# The templates of pods that the webhook converts.
- apiGroups: [resource.k8s.io]
  resources: [resourceclaimtemplates]
  verbs: [create, delete]
# Queues, the sizes of gangs, and what may keep a gang incomplete.
- apiGroups: [gpuslice.dev]
  resources: [gpuqueues]
  verbs: [list, watch]
- apiGroups: [gpuslice.dev]
  resources: [gpuqueues/status]
  verbs: [patch]
- apiGroups: [scheduling.k8s.io, scheduling.volcano.sh, scheduling.x-k8s.io]
  resources: [podgroups]
  verbs: [list, watch]
- apiGroups: [""]
  resources: [resourcequotas]
  verbs: [list, watch]
# Showing what converted pods use of a quota on nvidia.com/gpu.
- apiGroups: [""]
  resources: [resourcequotas/status]
  verbs: [patch]
# The finalizer, then the allocation. Kubernetes 1.36 also asks for `binding`.
- apiGroups: [resource.k8s.io]
  resources: [resourceclaims]
  verbs: [get, list, watch, patch]
- apiGroups: [resource.k8s.io]
  resources: [resourceclaims/status, resourceclaims/binding]
  verbs: [patch]
# Granting a resize, and dropping the device statuses of an allocation that is taken back (1.36).
- apiGroups: [resource.k8s.io]
  resources: [resourceclaims/driver]
  resourceNames: {{ prepend .Values.controller.otherDrivers "gpuslice.dev" | toJson }}
  verbs: ["arbitrary-node:patch"]
# Removing the scheduling gate, and saying why a pod waits.
- apiGroups: [""]
  resources: [pods]
  verbs: [get, list, watch, patch]
- apiGroups: [""]
  resources: [pods/status]
  verbs: [patch]
# Rebalancing the CPU requests of ranks.
- apiGroups: [""]
  resources: [pods/resize]
  verbs: [patch]
- apiGroups: [""]
  resources: [events]
  verbs: [create]
# Reclaim and preemption; a gang that stays partial; a pod bound where it can never have its GPU.
- apiGroups: [""]
  resources: [pods/eviction]
  verbs: [create]
# Keeping a Job from counting an eviction as a failure.
- apiGroups: [batch]
  resources: [jobs]
  verbs: [get]
- apiGroups: [""]
  resources: [namespaces]
  verbs: [get]
- apiGroups: [policy]
  resources: [poddisruptionbudgets]
  verbs: [list, watch]
{{- if ne (toString (.Values.controller.reclaim).budgetDeadline) "never" }}
# A pod whose disruption budget has delayed its eviction for too long.
- apiGroups: [""]
  resources: [pods]
  verbs: [delete]
{{- end }}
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
# Recording the leader's term.
- apiGroups: [""]
  resources: [serviceaccounts]
  resourceNames: [gpuslice-term]
  verbs: [get, patch]
- apiGroups: [""]
  resources: [secrets]
  resourceNames: [gpuslice-webhook]
  verbs: [get, patch]
# The history of run times, and the state that a leader leaves for the next.
- apiGroups: [""]
  resources: [configmaps]
  verbs: [create]
- apiGroups: [""]
  resources: [configmaps]
  resourceNames: [gpuslice-history, gpuslice-notes]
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
