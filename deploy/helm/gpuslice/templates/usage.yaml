{{- if .Values.controller.enabled }}
{{- $kinds := list
      (dict "kind" "GPUUsage" "scope" "Namespaced" "about" "A namespace's queues, and what its slices use now.")
      (dict "kind" "GPUUsageRecord" "scope" "Namespaced" "about" "A namespace's copy of its GPU hours. Read it with `gpuslice usage`.")
      (dict "kind" "ClusterGPUUsageRecord" "scope" "Cluster" "about" "Part of the cluster's history of GPU hours. Read it with `gpuslice usage`.") }}
{{- range $kinds }}
# Kept on uninstall, and with it the history.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: {{ lower .kind }}s.gpuslice.dev
  labels:
    {{- include "gpuslice.labels" $ | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
spec:
  group: gpuslice.dev
  scope: {{ .scope }}
  names: {kind: {{ .kind }}, plural: {{ lower .kind }}s, singular: {{ lower .kind }}}
  versions:
  - name: v1alpha1
    served: true
    storage: true
    {{- if eq .kind "GPUUsage" }}
    additionalPrinterColumns:
    - {name: Queue, type: string, jsonPath: ".status.queues[0].name"}
    - {name: GPUs, type: number, jsonPath: .status.gpus}
    - {name: Updated, type: date, jsonPath: .status.updated}
    {{- end }}
    schema:
      openAPIV3Schema:
        description: {{ quote .about }}
        type: object
        properties:
          {{- if eq .kind "GPUUsage" }}
          status: {type: object, x-kubernetes-preserve-unknown-fields: true}
          {{- else }}
          data: {type: object, additionalProperties: {type: string}}
          {{- end }}
---
{{- end }}
# Whoever may view a namespace sees its usage. No built-in role may change it.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpuslice-usage-view
  labels:
    {{- include "gpuslice.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
- apiGroups: [gpuslice.dev]
  resources: [gpuusages, gpuusagerecords]
  verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpuslice-usage-writer
  labels:
    {{- include "gpuslice.labels" . | nindent 4 }}
rules:
- apiGroups: [gpuslice.dev]
  resources: [gpuusages, gpuusagerecords, clustergpuusagerecords]
  verbs: [get, list, create, patch, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpuslice-usage-writer
  labels:
    {{- include "gpuslice.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpuslice-usage-writer}
subjects:
- {kind: ServiceAccount, name: gpuslice-controller, namespace: {{ .Release.Namespace | quote }}}
{{- end }}
