# What `gpuslice top` and `gpuslice queues` read. It shows every namespace's claims, and their pods' names.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpuslice-viewer
  labels:
    {{- include "gpuslice.labels" . | nindent 4 }}
rules:
- apiGroups: [resource.k8s.io]
  resources: [resourceslices, resourceclaims, deviceclasses]
  verbs: [get, list, watch]
- apiGroups: [gpuslice.dev]
  resources: [gpuqueues, gpuusages, gpuusagerecords, clustergpuusagerecords]
  verbs: [get, list, watch]
---
# Asking the plugins what is in use. In a ClusterRole, this would reach every pod of the cluster.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: gpuslice-viewer
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "gpuslice.labels" . | nindent 4 }}
rules:
- apiGroups: [""]
  resources: [pods]
  verbs: [list, watch]
- apiGroups: [""]
  resources: [pods/proxy]
  verbs: [get]
---
# With these two, whoever has `view`, `edit` or `admin` in a namespace has the same right to its claims.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpuslice-view-claims
  labels:
    {{- include "gpuslice.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
- apiGroups: [resource.k8s.io]
  resources: [resourceclaims, resourceclaimtemplates]
  verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpuslice-edit-claims
  labels:
    {{- include "gpuslice.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
- apiGroups: [resource.k8s.io]
  resources: [resourceclaims, resourceclaimtemplates]
  verbs: [create, update, patch, delete, deletecollection]
{{- if .Values.viewers }}
{{- range $role := list "ClusterRole" "Role" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $role }}Binding
metadata:
  name: gpuslice-viewer
  {{- if eq $role "Role" }}
  namespace: {{ $.Release.Namespace }}
  {{- end }}
  labels:
    {{- include "gpuslice.labels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $role }}, name: gpuslice-viewer}
subjects: {{ toJson $.Values.viewers }}
{{- end }}
{{- end }}
