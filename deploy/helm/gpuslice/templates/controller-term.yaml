{{- if .Values.controller.enabled }}
# A replica that was paused may believe it still leads. Its writes name its term, as their field manager, and
# each new leader posts its own term in an annotation here. No pod runs as this account, and it has no rights.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: gpuslice-term
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "gpuslice.labels" . | nindent 4 }}
automountServiceAccountToken: false
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpuslice-term
  labels:
    {{- include "gpuslice.labels" . | nindent 4 }}
spec:
  # It matches pods, and a fault in it must not touch those that use no GPU. A write that gets past is undone.
  failurePolicy: Ignore
  # The API server watches this kind anyway. Its copy of a Lease would stay frozen after a reinstall.
  paramKind: {apiVersion: v1, kind: ServiceAccount}
  matchConstraints:
    resourceRules:
    - apiGroups: [resource.k8s.io]
      apiVersions: [v1]
      operations: [UPDATE]
      resources: [resourceclaims, resourceclaims/status]
    # Not pods/status, which kubelets write all day.
    - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods, pods/resize]}
    - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods/eviction]}
    - {apiGroups: [gpuslice.dev], apiVersions: ["*"], operations: [UPDATE], resources: [gpuqueues/status]}
    - apiGroups: [gpuslice.dev]
      apiVersions: ["*"]
      operations: [CREATE, UPDATE]
      resources: [gpuusages, gpuusagerecords, clustergpuusagerecords]
    - apiGroups: [""]
      apiVersions: [v1]
      operations: [UPDATE]
      resources: [configmaps]
      resourceNames: [gpuslice-history, gpuslice-notes]
  matchConditions:
  - name: the-controller
    expression: >-
      request.userInfo.username ==
      {{ printf "system:serviceaccount:%s:gpuslice-controller" .Release.Namespace | toJson }}
  # A term is the Lease's uid, a slash, and its count of transitions.
  variables:
  - {name: own, expression: "string(request.options.?fieldManager.orValue('')).split('/')"}
  - {name: posted, expression: "params.metadata.?annotations[?'gpuslice.dev/term'].orValue('').split('/')"}
  validations:
  - expression: >-
      variables.own.size() != 3 || variables.posted.size() != 2 ||
      (variables.own[1] == variables.posted[0] && int(variables.own[2]) >= int(variables.posted[1]))
    reason: Forbidden
    message: this replica of the gpuslice controller no longer holds the Lease
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpuslice-term
  labels:
    {{- include "gpuslice.labels" . | nindent 4 }}
spec:
  policyName: gpuslice-term
  validationActions: [Deny]
  paramRef:
    name: gpuslice-term
    namespace: {{ .Release.Namespace }}
    parameterNotFoundAction: Allow
{{- end }}
