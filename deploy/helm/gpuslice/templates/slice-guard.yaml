# A pod that asks for a slice by annotation never starts without it. The webhook gives such a pod its claim, and
# this refuses one that it did not see: when the controller is off, or the platform keeps webhooks out of a namespace.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpuslice-slices
  labels:
    {{- include "gpuslice.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - {apiGroups: [""], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [pods]}
    {{- if not .Values.controller.enabled }}
    {{- include "gpuslice.workloadRules" "[CREATE, UPDATE]" | nindent 4 }}
    {{- end }}
  matchConditions:
  - name: asks-for-a-slice
    expression: >-
      {{- if .Values.controller.enabled }}
      {{ include "gpuslice.asksForSlice" "object.metadata" }}
      {{- else }}
      [request.kind.kind == 'Pod' ? dyn(object) : dyn(object).spec.?jobTemplate.orValue(dyn(object)).spec.template].exists(pod,
        {{ include "gpuslice.asksForSlice" "pod.?metadata" }})
      {{- end }}
  validations:
  - expression: >-
      request.kind.kind != 'Pod' || oldObject != null || (
        dyn(object).spec.?resourceClaims.orValue([]).exists(entry, entry.name == 'gpuslice') &&
        (dyn(object).spec.?initContainers.orValue([]) + dyn(object).spec.containers).exists(container,
          container.?resources.?claims.orValue([]).exists(claim, claim.name == 'gpuslice')))
    reason: Forbidden
    message: >-
      {{- if .Values.controller.enabled }}
      the pod asks for a slice with gpuslice.dev/memory, but gpuslice's webhook did not give it one, so it would
      start with no GPU: have an admin run `gpuslice doctor` in this namespace, or use a ResourceClaimTemplate
      {{- else }}
      gpuslice.dev/memory needs gpuslice's controller, which is turned off: use a ResourceClaimTemplate
      {{- end }}
  - expression: >-
      request.kind.kind != 'Pod' || oldObject == null || {{ include "gpuslice.sliceKeys" . }}.all(key,
        [object.metadata.?labels[?key].or(object.metadata.?annotations[?key])].all(now, !now.hasValue() ||
          now == oldObject.metadata.?labels[?key].or(oldObject.metadata.?annotations[?key])))
    reason: Forbidden
    message: >-
      gpuslice.dev/memory and the other slice annotations are read only when a pod is created: create the pod
      again, or change its slice with `gpuslice resize`
  {{- if not .Values.controller.enabled }}
  # A workload that had them already can still be scaled, and deleted.
  - expression: >-
      request.kind.kind == 'Pod' || (oldObject != null &&
        [dyn(oldObject).spec.?jobTemplate.orValue(dyn(oldObject)).spec.template].exists(pod,
          {{ include "gpuslice.asksForSlice" "pod.?metadata" }}))
    reason: Forbidden
    message: "gpuslice.dev/memory needs gpuslice's controller, which is turned off: use a ResourceClaimTemplate"
  {{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpuslice-slices
  labels:
    {{- include "gpuslice.labels" . | nindent 4 }}
spec:
  policyName: gpuslice-slices
  validationActions: [Deny]
