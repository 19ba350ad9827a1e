{{- if .Values.controller.enabled }}
{{- $controller := printf "system:serviceaccount:%s:gpuslice-controller" .Release.Namespace }}
# One allocator for our devices: two would overbook them, and the other could jump the line.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpuslice-fence
  labels:
    {{- include "gpuslice.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - {apiGroups: [resource.k8s.io], apiVersions: [v1], operations: [UPDATE], resources: [resourceclaims/status]}
  matchConditions:
  - name: not-the-controller
    expression: request.userInfo.username != {{ toJson $controller }}
  validations:
  # Once set, an allocation can only be cleared.
  - expression: >-
      oldObject.?status.?allocation.hasValue() ||
      !object.?status.?allocation.?devices.?results.orValue([]).exists(result,
        result.driver in {{ prepend .Values.controller.otherDrivers "gpuslice.dev" | toJson }})
    reason: Forbidden
    message: >-
      only the gpuslice controller allocates these devices: see the pod's events from gpuslice. If there
      are none, check that the controller runs, and label the DeviceClass gpuslice.dev/managed=true
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpuslice-fence
  labels:
    {{- include "gpuslice.labels" . | nindent 4 }}
spec:
  policyName: gpuslice-fence
  validationActions: [Deny]
---
# A replica that was paused may believe it still leads. Its writes name its term, as their field manager.
# This is a policy of its own, so that the fence above does not depend on the Lease being there.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpuslice-term
  labels:
    {{- include "gpuslice.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  paramKind: {apiVersion: coordination.k8s.io/v1, kind: Lease}
  matchConstraints:
    resourceRules:
    - {apiGroups: [resource.k8s.io], apiVersions: [v1], operations: [UPDATE], resources: [resourceclaims/status]}
  matchConditions:
  - name: the-controller
    expression: request.userInfo.username == {{ toJson $controller }}
  validations:
  - expression: request.options.?fieldManager.orValue('') == 'gpuslice/' + params.spec.?holderIdentity.orValue('')
    reason: Forbidden
    message: this replica of the gpuslice controller does not hold the Lease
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
    name: gpuslice-controller
    namespace: {{ .Release.Namespace }}
    parameterNotFoundAction: Allow
{{- end }}
