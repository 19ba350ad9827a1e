{{- if .Values.controller.enabled }}
{{- $controller := printf "system:serviceaccount:%s:gpuslice-controller" .Release.Namespace }}
{{- $node := printf "system:serviceaccount:%s:gpuslice-node" .Release.Namespace }}
# One allocator for our devices: two would overbook them, and the other could bypass the queues. A resize is an
# allocation too, so only the controller writes grants, and only the node answers them.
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
  variables:
  - name: byNode
    expression: request.userInfo.username == {{ toJson $node }}
  # A pod's token names its node.
  - name: nodes
    expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([])
  # Each of these is a pair: before the write, and after it.
  - name: statuses
    expression: "[oldObject, object].map(claim, dyn(claim).?status.orValue({}))"
  - name: ours
    expression: variables.statuses.map(s, s.?devices.orValue([]).filter(entry, entry.driver == 'gpuslice.dev'))
  - name: grants
    expression: >-
      variables.ours.map(entries, entries.map(entry, [
        dyn(entry.transformMap(key, value, !(key in ['data', 'conditions']), value)),
        dyn(entry.?data.orValue({}).transformMap(key, value, !(key in ['use', 'activity']), value)),
        dyn(entry.?conditions.orValue(null) == null ? [] : entry.conditions.filter(c, c.type != 'Applied'))]))
  validations:
  # Once set, an allocation can only be cleared.
  - expression: >-
      oldObject.?status.?allocation.hasValue() ||
      !object.?status.?allocation.?devices.?results.orValue([]).exists(result,
        result.driver in {{ prepend .Values.controller.otherDrivers "gpuslice.dev" | toJson }})
    reason: Forbidden
    message: >-
      only the gpuslice controller allocates these devices: see the pod's events from gpuslice. If there
      are none, check that the controller runs, and label the DeviceClass gpuslice.dev/managed=true.
      An extended resource cannot be served: use a ResourceClaimTemplate
  - expression: >-
      variables.byNode || !variables.statuses[1].?allocation.hasValue() ||
      [0, 1].all(side, variables.ours[side].all(entry, entry in variables.ours[1 - side]))
    reason: Forbidden
    message: >-
      only gpuslice writes its entries in status.devices: to change a slice, run `gpuslice resize` or set the
      annotation gpuslice.dev/resize
  - expression: >-
      !variables.byNode || (
        [0, 1].all(side, variables.grants[side].all(grant, grant in variables.grants[1 - side])) &&
        variables.statuses[0].?allocation == variables.statuses[1].?allocation &&
        variables.statuses[0].?reservedFor == variables.statuses[1].?reservedFor &&
        [0, 1].all(side, variables.statuses[side].?devices.orValue([]).all(entry,
          entry in variables.statuses[1 - side].?devices.orValue([]) ||
          (entry.driver == 'gpuslice.dev' && variables.nodes.all(name, name == entry.pool)))))
    reason: Forbidden
    message: a gpuslice node changes only the condition Applied, data.use and data.activity, and only of its own devices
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
{{- end }}
