{{/*
Object names are fixed rather than taken from the release: the driver's name is one per cluster, so
there can be only one release.
*/}}

{{- define "gpuslice.labels" -}}
app.kubernetes.io/name: gpuslice
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* Takes the component's name. */}}
{{- define "gpuslice.selector" -}}
app.kubernetes.io/name: gpuslice
app.kubernetes.io/component: {{ . }}
{{- end }}

{{- define "gpuslice.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion | toString) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/*
Is not empty if the chart is rendered for a known cluster, as by `helm install`, Flux or Argo CD. Only a
cluster lists kinds beside its API versions. Plain `helm template` has no cluster, and makes up a version.
*/}}
{{- define "gpuslice.knowsCluster" -}}
{{- if .Capabilities.APIVersions.Has "apps/v1/DaemonSet" }}true{{ end }}
{{- end }}
