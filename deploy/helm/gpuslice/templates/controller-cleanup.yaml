{{- /*
`gpuslice cleanup`, once Helm has deleted the webhook: after an uninstall, and after an upgrade or a rollback
to a release without the controller. Before an uninstall, the Job gpuslice-resume has the nodes resume what is
suspended. Their account and its rights exist only while they run.
What applies the output of `helm template` knows no hooks, and would run the Job at once and keep its rights.
*/}}
{{- $after := ternary "post-delete" "post-delete,post-upgrade,post-rollback" .Values.controller.enabled }}
{{- $jobs := dict "gpuslice-cleanup" $after }}
{{- if .Values.controller.enabled }}
{{- $_ := set $jobs "gpuslice-resume" "pre-delete" }}
{{- end }}
{{- define "gpuslice.cleanup.metadata" -}}
name: gpuslice-cleanup
labels:
  {{- include "gpuslice.labels" . | nindent 2 }}
annotations:
  helm.sh/hook: post-delete,{{ if .Values.controller.enabled }}pre-delete{{ else }}post-upgrade,post-rollback{{ end }}
{{- end }}
{{- if include "gpuslice.knowsCluster" . }}
{{- $passing := "helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded,hook-failed" }}
apiVersion: v1
kind: ServiceAccount
metadata:
  namespace: {{ .Release.Namespace }}
  {{- include "gpuslice.cleanup.metadata" . | nindent 2 }}
    {{ $passing }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "gpuslice.cleanup.metadata" . | nindent 2 }}
    {{ $passing }}
rules:
# What is still installed. Helm has deleted the webhook and the policies, so it only checks.
- apiGroups: [rbac.authorization.k8s.io]
  resources: [clusterrolebindings]
  resourceNames: [gpuslice-node]
  verbs: [get]
- apiGroups: [apps]
  resources: [deployments, daemonsets]
  resourceNames: [gpuslice-controller, gpuslice-node]
  verbs: [get]
# Its pods resume what is suspended as they end.
- apiGroups: [apps]
  resources: [daemonsets]
  resourceNames: [gpuslice-node]
  verbs: [delete]
- apiGroups: [admissionregistration.k8s.io]
  resources: [mutatingwebhookconfigurations, validatingadmissionpolicies, validatingadmissionpolicybindings]
  verbs: [list]
# Removing scheduling gates, and taking back what was allocated to pods that still had one.
- apiGroups: [""]
  resources: [pods]
  verbs: [list, patch]
- apiGroups: [resource.k8s.io]
  resources: [resourceclaims]
  verbs: [list]
- apiGroups: [resource.k8s.io]
  resources: [resourceclaims/status, resourceclaims/binding]
  verbs: [patch]
- apiGroups: [resource.k8s.io]
  resources: [resourceclaims/driver]
  resourceNames: {{ prepend .Values.controller.otherDrivers "gpuslice.dev" | toJson }}
  verbs: ["arbitrary-node:patch"]
# What the plugins and the controller made.
- apiGroups: [resource.k8s.io]
  resources: [resourceslices, resourceclaimtemplates]
  verbs: [list, delete]
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  resourceNames: [gpuslice-controller]
  verbs: [delete]
- apiGroups: [""]
  resources: [events]
  verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "gpuslice.cleanup.metadata" . | nindent 2 }}
    {{ $passing }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpuslice-cleanup}
subjects:
- {kind: ServiceAccount, name: gpuslice-cleanup, namespace: {{ .Release.Namespace | quote }}}
{{- range $name, $events := $jobs }}
{{- with $ }}
---
apiVersion: batch/v1
kind: Job
metadata:
  namespace: {{ .Release.Namespace }}
  name: {{ $name }}
  labels:
    {{- include "gpuslice.labels" . | nindent 4 }}
  annotations:
    helm.sh/hook: {{ $events }}
    helm.sh/hook-weight: "1"
    # Helm prints the log from 3.18 on. For an earlier one, the Job stays an hour.
    helm.sh/hook-output-log-policy: hook-succeeded,hook-failed
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  ttlSecondsAfterFinished: 3600
  backoffLimit: 2
  activeDeadlineSeconds: 240
  template:
    metadata:
      labels:
        {{- include "gpuslice.selector" "cleanup" | nindent 8 }}
    spec:
      restartPolicy: Never
      serviceAccountName: gpuslice-cleanup
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets: {{ toJson . }}
      {{- end }}
      nodeSelector: {{ toJson .Values.controller.nodeSelector }}
      tolerations: {{ toJson .Values.controller.tolerations }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
      - name: cleanup
        {{- include "gpuslice.image" . | nindent 8 }}
        command: [gpuslice, cleanup, --namespace={{ .Release.Namespace }}{{ if eq $events "pre-delete" }}, --stop-nodes{{ end }}]
        resources: {{ toJson .Values.controller.resources }}
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities: {drop: [ALL]}
{{- end }}
{{- end }}
{{- end }}
