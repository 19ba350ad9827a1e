{{- if .Values.controller.enabled }}
{{- /* A key that may be a slice's, rightly spelt or not. manifests/slices.py has the first pattern too. */}}
{{- $likeOurs := "key.matches('(?i)^gpu[-_.]?sl[a-z]*([.][a-z0-9]+)*[/.]') && !key.matches('^gpuslice[.]dev/(queue|gang.*|converted)$')" }}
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
- name: slice.gpuslice.dev
  admissionReviewVersions: [v1]
  # The leader makes the templates, for pods that came to exist.
  sideEffects: None
  # A pod that slipped through would start with no GPU. Its owner tries again instead.
  failurePolicy: Fail
  timeoutSeconds: 10
  # A later webhook may change the annotations, or the containers.
  reinvocationPolicy: IfNeeded
  clientConfig:
    service: {name: gpuslice-webhook, namespace: {{ .Release.Namespace | quote }}, path: /slice}
  rules:
  - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
  matchConditions:
  - name: asks-for-a-slice
    expression: >-
      {{ include "gpuslice.asksForSlice" "object.metadata" }}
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
{{- range $name, $optedIn := dict "convert-claim" true "convert-unserved-claim" false }}
{{- if or $optedIn $.Values.deviceClass.nvidia }}
- name: {{ $name }}.gpuslice.dev
  admissionReviewVersions: [v1]
  sideEffects: None
  # A claim cannot be edited, so one that slipped through would wait for ever for NVIDIA's driver.
  failurePolicy: Fail
  timeoutSeconds: 10
  clientConfig:
    service: {name: gpuslice-webhook, namespace: {{ $.Release.Namespace | quote }}, path: /{{ $name }}}
  namespaceSelector:
    {{- if $optedIn }}
    matchLabels: {gpuslice.dev/convert: "true"}
    {{- else }}
    matchExpressions:
    - {key: gpuslice.dev/convert, operator: NotIn, values: ["true", "false"]}
    {{- end }}
  rules:
  - {apiGroups: [resource.k8s.io], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [resourceclaims]}
  matchConditions:
  - name: is-new-or-converted
    expression: oldObject == null || oldObject.metadata.?annotations[?'gpuslice.dev/replaced'].hasValue()
  - name: names-a-class-of-nvidia
    expression: >-
      object.?spec.?devices.?requests.orValue([]).exists(request,
        (has(request.exactly) ? [request.exactly] : request.?firstAvailable.orValue([])).exists(option,
          option.?deviceClassName.orValue('') in ['gpu.nvidia.com', 'mig.nvidia.com']))
{{- end }}
{{- end }}
# Those below change nothing, and are skipped while no replica answers. They are defined here so that there is one
# configuration to trust and to remove.
- name: misspelt.gpuslice.dev
  admissionReviewVersions: [v1]
  sideEffects: None
  failurePolicy: Ignore
  timeoutSeconds: 3
  clientConfig:
    service: {name: gpuslice-webhook, namespace: {{ .Release.Namespace | quote }}, path: /slice}
  rules:
  - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
  matchConditions:
  - name: has-no-claim
    expression: object.spec.?resourceClaims.orValue([]).size() == 0
  - name: may-mean-a-slice
    expression: >-
      ([object.metadata.?annotations, object.metadata.?labels] +
       object.spec.?containers.orValue([]).map(container, container.?resources.?requests)
      ).exists(keys, keys.orValue({}).exists(key, {{ $likeOurs }}))
{{- range $name, $optedIn := dict "converted-workload" true "workload" false }}
- name: {{ $name }}.gpuslice.dev
  admissionReviewVersions: [v1]
  sideEffects: None
  failurePolicy: Ignore
  timeoutSeconds: 3
  clientConfig:
    service: {name: gpuslice-webhook, namespace: {{ $.Release.Namespace | quote }}, path: /workload}
  namespaceSelector:
    matchExpressions:
    - {key: gpuslice.dev/convert, operator: {{ ternary "In" "NotIn" $optedIn }}, values: ["true"]}
  rules:
  {{- include "gpuslice.workloadRules" "[CREATE, UPDATE]" | nindent 2 }}
  - apiGroups: [kubeflow.org, jobset.x-k8s.io, leaderworkerset.x-k8s.io, ray.io, batch.volcano.sh]
    apiVersions: ["*"]
    operations: [CREATE, UPDATE]
    resources: [pytorchjobs, mpijobs, tfjobs, jobsets, leaderworkersets, rayclusters, rayjobs, rayservices, jobs]
  matchConditions:
  # Of what a CronJob or an operator makes, no one would read the warning.
  - name: is-applied-by-someone
    expression: "!has(object.metadata.ownerReferences) && !has(object.metadata.deletionTimestamp)"
  - name: is-new-or-changed
    expression: >-
      oldObject == null || object.?spec != oldObject.?spec ||
      ({{ include "gpuslice.asksForSlice" "object.metadata" }}) !=
      ({{ include "gpuslice.asksForSlice" "oldObject.metadata" }})
  {{- if not $optedIn }}
  # A custom resource may have its pod templates anywhere.
  - name: may-mean-a-slice
    expression: >-
      !(request.kind.group in ['apps', 'batch']) ||
      [object.?spec.?jobTemplate.orValue(object)].exists(owner,
        ([object.?metadata, owner.?metadata, owner.?spec.?template.?metadata].map(metadata,
          [metadata.?annotations, metadata.?labels]) +
         owner.?spec.?template.?spec.?containers.orValue([]).map(container,
          [container.?resources.?limits, container.?resources.?requests])
        ).exists(pair, pair.exists(keys, keys.orValue({}).exists(key, {{ $likeOurs }}))))
  {{- end }}
{{- end }}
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
