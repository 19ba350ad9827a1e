{{- if .Values.controller.enabled }}
# The controller makes the certificate, keeps it here, renews it, and fills in `caBundle` below.
apiVersion: v1
kind: Secret
metadata:
  name: gpuslice-webhook
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "gpuslice.labels" . | nindent 4 }}
---
apiVersion: v1
kind: Service
metadata:
  name: gpuslice-webhook
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "gpuslice.labels" . | nindent 4 }}
spec:
  selector:
    {{- include "gpuslice.selector" "controller" | nindent 4 }}
  ports:
  - {name: webhook, port: 443, targetPort: webhook}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: gpuslice
  labels:
    {{- include "gpuslice.labels" . | nindent 4 }}
webhooks:
- name: gate.gpuslice.dev
  admissionReviewVersions: [v1]
  sideEffects: None
  # A pod that misses its scheduling gate still cannot get past the admission policy gpuslice-fence.
  failurePolicy: Ignore
  timeoutSeconds: 3
  # A later webhook may be the one that adds the claims.
  reinvocationPolicy: IfNeeded
  clientConfig:
    service: {name: gpuslice-webhook, namespace: {{ .Release.Namespace | quote }}, path: /gate}
  rules:
  - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
  matchConditions:
  - name: has-claims-or-a-gang
    expression: >-
      object.spec.?resourceClaims.orValue([]).size() > 0 ||
      ['gpuslice.dev/gang', 'gpuslice.dev/gang-size', 'gpuslice.dev/rank-weights',
       'kueue.x-k8s.io/pod-group-name', 'scheduling.volcano.sh/group-name',
       'scheduling.k8s.io/group-name', 'scheduling.x-k8s.io/pod-group'
      ].exists(key, key in object.metadata.?labels.orValue({}) || key in object.metadata.?annotations.orValue({}))
- name: convert.gpuslice.dev
  admissionReviewVersions: [v1]
  # The leader makes the templates, for pods that came to exist.
  sideEffects: None
  # A pod that slipped through would wait for ever, or take a device plugin's GPU outside its quota. Its owner
  # tries again instead. Only pods that ask for a GPU, in namespaces that opt in, are at stake.
  failurePolicy: Fail
  timeoutSeconds: 10
  reinvocationPolicy: IfNeeded
  clientConfig:
    service: {name: gpuslice-webhook, namespace: {{ .Release.Namespace | quote }}, path: /convert}
  namespaceSelector:
    matchLabels: {gpuslice.dev/convert: "true"}
  rules:
  - {apiGroups: [""], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [pods]}
  matchConditions:
  # Applying a pod's manifest a second time puts back what was converted.
  - name: is-new-or-converted
    expression: oldObject == null || 'gpuslice.dev/converted' in oldObject.metadata.?labels.orValue({})
  - name: asks-for-a-gpu
    expression: >-
      object.metadata.?annotations.orValue({}).exists(name,
        name.matches('^(gpu-fraction|gpu-memory|nvidia[.]com/container[.].+[.]gpu-memory[.](request|limit))$')) ||
      [object.spec.?initContainers, object.spec.?containers].exists(list, list.orValue([]).exists(container,
        [container.?resources.?limits.orValue({}), container.?resources.?requests.orValue({})].exists(amounts,
          amounts.exists(name, name.contains('/') && string(amounts[name]) != '0' &&
            name.matches('^(nvidia[.]com/(gpu|gpu[.]shared|gpumem|gpumem-percentage|gpucores|mig-.+)|volcano[.]sh/(vgpu-(number|memory|memory-percentage|cores)|gpu-(number|memory)))$')))))
# It changes and refuses nothing. It is defined here so that there is one configuration to trust and to remove.
- name: warn.gpuslice.dev
  admissionReviewVersions: [v1]
  sideEffects: None
  failurePolicy: Ignore
  timeoutSeconds: 3
  clientConfig:
    service: {name: gpuslice-webhook, namespace: {{ .Release.Namespace | quote }}, path: /warn}
  rules:
  - apiGroups: [resource.k8s.io]
    apiVersions: [v1]
    operations: [CREATE]
    resources: [resourceclaims, resourceclaimtemplates]
  - {apiGroups: [resource.k8s.io], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [deviceclasses]}
  - {apiGroups: [batch], apiVersions: [v1], operations: [CREATE], resources: [jobs, cronjobs]}
  matchConditions:
  # Of a Job that a CronJob or an operator makes, no one would read the warning.
  - name: is-no-job-or-has-a-deadline
    expression: >-
      request.kind.group != 'batch' || (!has(object.metadata.ownerReferences) &&
        (has(object.spec.activeDeadlineSeconds) || object.spec.?jobTemplate.?spec.?activeDeadlineSeconds.hasValue()))
  # No one would read the warning, and each pod would wait for it.
  - name: not-made-for-a-pod
    expression: >-
      !('resource.kubernetes.io/pod-claim-name' in object.metadata.?annotations.orValue({})) &&
      !('gpuslice.dev/converted' in object.metadata.?labels.orValue({}))
{{- end }}
