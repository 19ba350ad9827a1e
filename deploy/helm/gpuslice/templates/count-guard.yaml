{{- /* The version that Helm makes up is always a minor release's first, so any other was given on purpose. */}}
{{- $version := .Capabilities.KubeVersion.Version }}
{{- $madeUp := and (not (include "gpuslice.knowsCluster" .)) (regexMatch "^v?[0-9]+[.][0-9]+([.]0)?$" $version) }}
{{- if or $madeUp (semverCompare "<1.35.0-0" $version) }}
# kube-scheduler 1.34 crashes when it tries to allocate several slices for one request. It would try for
# any pod that missed its scheduling gate, and before any write that the admission policy gpuslice-fence could
# refuse. This is a policy and not a webhook so that it holds while the controller is down. It is evaluated
# once for each DeviceClass.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpuslice-count
  labels:
    {{- include "gpuslice.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  paramKind: {apiVersion: resource.k8s.io/v1, kind: DeviceClass}
  matchConstraints:
    resourceRules:
    - apiGroups: [resource.k8s.io]
      apiVersions: [v1]
      operations: [CREATE]
      resources: [resourceclaims, resourceclaimtemplates]
  variables:
  - name: spec
    expression: "has(dyn(object).spec.spec) ? dyn(object).spec.spec : dyn(object).spec"
  - name: offenders
    expression: >-
      variables.spec.?devices.?requests.orValue([]).filter(request,
        (has(request.exactly) ? [request.exactly] : request.?firstAvailable.orValue([])).exists(option,
          option.?count.orValue(1) > 1 &&
          option.?capacity.?requests.?memory.hasValue() &&
          option.deviceClassName == params.metadata.name &&
          (params.metadata.?labels[?'gpuslice.dev/managed'].orValue('') == 'true' ||
           params.spec.?config.orValue([]).exists(config, config.?opaque.?driver.orValue('') == 'gpuslice.dev') ||
           [params.spec, option].exists(part, part.?selectors.orValue([]).exists(selector,
             selector.?cel.?expression.orValue('').contains('gpuslice.dev'))))))
  validations:
  - expression: variables.offenders.size() == 0
    messageExpression: >-
      'request "' + variables.offenders[0].name + '" asks for part of a GPU with a count above 1, which can
      crash kube-scheduler 1.34: write several requests with count 1 instead'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpuslice-count
  labels:
    {{- include "gpuslice.labels" . | nindent 4 }}
spec:
  policyName: gpuslice-count
  validationActions: [Deny]
  paramRef:
    selector: {}
    parameterNotFoundAction: Allow
{{- end }}
