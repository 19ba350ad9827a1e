{{/* CEL that the webhook and the policy gpuslice-slices share. manifests/slices.py has the same keys. */}}

{{- define "gpuslice.sliceKeys" -}}
['gpuslice.dev/memory', 'gpuslice.dev/compute', 'gpuslice.dev/compute-limit', 'gpuslice.dev/class', 'gpuslice.dev/container']
{{- end }}

{{/* Takes an expression for optional metadata, and is true if they ask for a slice. */}}
{{- define "gpuslice.asksForSlice" -}}
{{ include "gpuslice.sliceKeys" . }}.exists(key, {{ . }}.?annotations[?key].hasValue() || {{ . }}.?labels[?key].hasValue())
{{- end }}

{{/* The kinds of Kubernetes' own that make pods from a template. Takes the operations. */}}
{{- define "gpuslice.workloadRules" -}}
- {apiGroups: [apps], apiVersions: [v1], operations: {{ . }}, resources: [deployments, statefulsets, daemonsets, replicasets]}
- {apiGroups: [batch], apiVersions: [v1], operations: {{ . }}, resources: [jobs, cronjobs]}
{{- end }}
