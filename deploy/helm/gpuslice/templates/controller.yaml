{{- if .Values.controller.enabled }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: gpuslice-controller
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "gpuslice.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.controller.replicas }}
  selector:
    matchLabels:
      {{- include "gpuslice.selector" "controller" | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "gpuslice.selector" "controller" | nindent 8 }}
    spec:
      serviceAccountName: gpuslice-controller
      {{- with .Values.controller.priorityClassName }}
      priorityClassName: {{ . | quote }}
      {{- end }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets: {{ toJson . }}
      {{- end }}
      nodeSelector: {{ toJson .Values.controller.nodeSelector }}
      tolerations: {{ toJson .Values.controller.tolerations }}
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
          - weight: 100
            podAffinityTerm:
              topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels:
                  {{- include "gpuslice.selector" "controller" | nindent 18 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
      - name: controller
        {{- include "gpuslice.image" . | nindent 8 }}
        command:
        - gpuslice
        - controller
        - --namespace={{ .Release.Namespace }}
        - {{ printf "--placement=%s" .Values.controller.placement | quote }}
        {{- /* `helm upgrade --reuse-values` from a release without these leaves them unset. */}}
        {{- range $flag, $value := dict
              "ordering" .Values.controller.ordering
              "small-job-gpus" .Values.controller.smallJobGPUs
              "gang-timeout" (.Values.controller.gangs).timeout
              "half-life" (.Values.controller.pastUse).halfLife
              "min-run-time" (.Values.controller.reclaim).minRunTime
              "budget-deadline" (.Values.controller.reclaim).budgetDeadline
              "max-grace-period" (.Values.controller.reclaim).maxGracePeriod
              "usage-interval" (.Values.usage).interval
              "exit-timeout" (.Values.controller.reclaim).exitTimeout }}
        {{- if not (has (toString $value) (list "" "<nil>")) }}
        - {{ printf "--%s=%v" $flag $value | quote }}
        {{- end }}
        {{- end }}
        {{- range $flag, $value := dict
              "fair-sharing" (.Values.controller.reclaim).fairSharing
              "consolidation" .Values.controller.consolidation }}
        {{- if eq (toString $value) "false" }}
        - --no-{{ $flag }}
        {{- end }}
        {{- end }}
        {{- range (.Values.controller.gangs).topologyLabel | default list | toStrings }}
        - {{ printf "--topology-label=%s" . | quote }}
        {{- end }}
        {{- range .Values.controller.otherDrivers }}
        - {{ printf "--other-driver=%s" . | quote }}
        {{- end }}
        {{- range $model, $price := (.Values.usage).prices }}
        - {{ printf "--price=%s=%v" $model $price | quote }}
        {{- end }}
        {{- include "gpuslice.logFlags" . | nindent 8 }}
        {{- with include "gpuslice.metricsPort" . }}
        - --metrics-port={{ . }}
        {{- end }}
        ports:
        - {name: webhook, containerPort: 9443}
        {{- with include "gpuslice.metricsPort" . }}
        - {name: metrics, containerPort: {{ . }}}
        {{- end }}
        startupProbe:
          httpGet: {scheme: HTTPS, port: webhook, path: /readyz}
          periodSeconds: 1
          failureThreshold: 300
        readinessProbe:
          httpGet: {scheme: HTTPS, port: webhook, path: /readyz}
          periodSeconds: 5
          timeoutSeconds: 5
        livenessProbe:
          httpGet: {scheme: HTTPS, port: webhook, path: /healthz}
          timeoutSeconds: 10
        # It goes on answering until the API server has stopped calling it.
        lifecycle:
          preStop: {sleep: {seconds: 3}}
        resources: {{ toJson .Values.controller.resources }}
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities: {drop: [ALL]}
        volumeMounts:
        - {name: tmp, mountPath: /tmp}
      volumes:
      # The webhook's key passes through here on its way into the TLS library.
      - name: tmp
        emptyDir: {medium: Memory, sizeLimit: 8Mi}
{{- end }}
