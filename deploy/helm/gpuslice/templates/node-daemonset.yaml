{{- $kubelet := clean .Values.node.kubeletDirectory }}
{{- $directory := printf "%s/plugins/gpuslice.dev" $kubelet }}
{{- $mock := .Values.mock.gpus }}
{{- $surge := hasKey .Values.node "maxSurge" | ternary .Values.node.maxSurge 1 }}
{{- if gt (float64 .Values.agent.minQuota) (float64 .Values.agent.maxQuota) }}
{{- fail "agent.minQuota is above agent.maxQuota: lower the first or raise the second" }}
{{- end }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: gpuslice-node
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "gpuslice.labels" . | nindent 4 }}
spec:
  updateStrategy:
    type: RollingUpdate
    {{- if eq (toString $surge) "0" }}
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
    {{- else }}
    rollingUpdate: {maxSurge: {{ toJson $surge }}, maxUnavailable: 0}
    {{- end }}
  # The new pod takes over as it starts, and the old one stands by for this long in case that goes wrong.
  minReadySeconds: 5
  selector:
    matchLabels:
      {{- include "gpuslice.selector" "node" | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "gpuslice.selector" "node" | nindent 8 }}
      annotations:
        kubectl.kubernetes.io/default-container: plugin
    spec:
      serviceAccountName: gpuslice-node
      # NVML names processes by the host's pids.
      hostPID: true
      # It stops at once, unless it is leaving the node and has suspended slices to resume.
      terminationGracePeriodSeconds: 120
      {{- with .Values.node.priorityClassName }}
      priorityClassName: {{ . | quote }}
      {{- end }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets: {{ toJson . }}
      {{- end }}
      nodeSelector: {{ merge (dict) .Values.node.nodeSelector (dict "kubernetes.io/os" "linux") | toJson }}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
            - matchExpressions:
              {{- if .Values.node.joinByLabel }}
              - {key: gpuslice.dev/enabled, operator: In, values: ["true"]}
              {{- else }}
              - {key: gpuslice.dev/enabled, operator: NotIn, values: ["false"]}
              {{- end }}
      tolerations: {{ toJson .Values.node.tolerations }}
      securityContext:
        # Kubelet's directories are root's.
        runAsUser: 0
        runAsGroup: 0
      containers:
      - name: plugin
        {{- include "gpuslice.image" . | nindent 8 }}
        command:
        - gpuslice
        - plugin
        - --node-name=$(NODE_NAME)
        - --pod-uid=$(POD_UID)
        - --probe-port=9401
        - --namespace={{ .Release.Namespace }}
        - --alive-file=/run/gpuslice-pod/plugin.lock
        {{- if .Values.node.joinByLabel }}
        - --join-by-label
        {{- end }}
        - {{ printf "--kubelet-dir=%s" $kubelet | quote }}
        {{- if $mock }}
        - --mock-state=/run/gpuslice-mock
        {{- else }}
        - --host-root=/host
        - {{ printf "--driver-root=%s" .Values.node.driverRoot | quote }}
        {{- end }}
        {{- if .Values.plugin.evict.escaped }}
        - --evict-escaped
        {{- end }}
        {{- if .Values.plugin.evict.unclaimed }}
        - --evict-unclaimed
        {{- end }}
        {{- if .Values.plugin.allowUnclaimedGPUs }}
        - --allow-unclaimed-gpus
        {{- end }}
        {{- if hasKey .Values.plugin "seLinuxContext" }}
        - {{ printf "--selinux-context=%s" .Values.plugin.seLinuxContext | quote }}
        {{- end }}
        {{- with (.Values.plugin.health).recoveryTime }}
        - --recovery-time={{ . }}
        {{- end }}
        {{- range (.Values.plugin.health).ignoreXids }}
        - --ignore-xid={{ int . }}
        {{- end }}
        {{- include "gpuslice.logFlags" . | nindent 8 }}
        {{- with include "gpuslice.metricsPort" . }}
        - --metrics-port={{ . }}
        ports:
        - {name: metrics, containerPort: {{ . }}}
        {{- end }}
        env:
        - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
        - {name: POD_UID, valueFrom: {fieldRef: {fieldPath: metadata.uid}}}
        # The controller sends nothing new to a node whose pod is not ready.
        readinessProbe:
          httpGet: {path: /readyz, port: 9401}
          periodSeconds: 2
          timeoutSeconds: 3
          failureThreshold: 2
        livenessProbe:
          httpGet: {path: /livez, port: 9401}
          initialDelaySeconds: 60
          periodSeconds: 15
          timeoutSeconds: 10
          terminationGracePeriodSeconds: 5
        resources: {{ toJson .Values.plugin.resources }}
        securityContext:
          readOnlyRootFilesystem: true
          {{- if $mock }}
          allowPrivilegeEscalation: false
          capabilities: {drop: [ALL]}
          {{- else }}
          # Nothing less opens every GPU's device file, and lists MIG instances.
          privileged: true
          {{- end }}
        # Paths that reach kubelet or a CDI spec are the same inside as on the host.
        volumeMounts:
        - {name: plugin, mountPath: {{ quote $directory }}}
        - {name: registry, mountPath: {{ printf "%s/plugins_registry" $kubelet | quote }}}
        - {name: cdi, mountPath: /var/run/cdi}
        - {name: tmp, mountPath: /tmp}
        - {name: pod, mountPath: /run/gpuslice-pod}
        {{- if $mock }}
        - {name: mock, mountPath: /run/gpuslice-mock}
        {{- else }}
        - {name: host, mountPath: /host, readOnly: true, mountPropagation: HostToContainer}
        {{- end }}
      - name: agent
        {{- include "gpuslice.image" . | nindent 8 }}
        command:
        - gpuslice
        - agent
        - {{ printf "--state-dir=%s/agent" $directory | quote }}
        {{- if $mock }}
        - {{ printf "--mock=%s" $mock | quote }}
        - --mock-state=/run/gpuslice-mock
        - --mock-seed=$(NODE_NAME)
        {{- else }}
        - {{ printf "--driver-root=%s" (printf "/host/%s" .Values.node.driverRoot | clean) | quote }}
        {{- end }}
        - --take-over
        - --max-quota={{ .Values.agent.maxQuota }}
        - --min-quota={{ .Values.agent.minQuota }}
        - --update-rate={{ .Values.agent.updateRate }}
        - --window-size={{ .Values.agent.windowSize }}
        {{- include "gpuslice.logFlags" . | nindent 8 }}
        env:
        - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
        livenessProbe:
          exec:
            command: [python, -m, gpuslice.agent.probe, {{ printf "%s/agent" $directory | quote }}]
          initialDelaySeconds: 60
          periodSeconds: 15
          timeoutSeconds: 15
          terminationGracePeriodSeconds: 5
        # A plugin that is leaving the node needs the agent until it has ended.
        lifecycle:
          preStop:
            exec:
              command: [python, -Sc, 'import fcntl; fcntl.flock(open("/run/gpuslice-pod/plugin.lock", "a"), fcntl.LOCK_EX)']
        resources: {{ toJson .Values.agent.resources }}
        securityContext:
          readOnlyRootFilesystem: true
          {{- if $mock }}
          allowPrivilegeEscalation: false
          # To see which slice another user's process belongs to.
          capabilities: {drop: [ALL], add: [SYS_PTRACE, DAC_OVERRIDE]}
          {{- else }}
          privileged: true
          {{- end }}
        volumeMounts:
        - {name: agent, mountPath: {{ printf "%s/agent" $directory | quote }}}
        - {name: pod, mountPath: /run/gpuslice-pod}
        {{- if $mock }}
        - {name: mock, mountPath: /run/gpuslice-mock}
        {{- else }}
        - {name: host, mountPath: /host, readOnly: true, mountPropagation: HostToContainer}
        {{- end }}
      volumes:
      - name: plugin
        hostPath: {path: {{ quote $directory }}, type: DirectoryOrCreate}
      - name: agent
        hostPath: {path: {{ printf "%s/agent" $directory | quote }}, type: DirectoryOrCreate}
      # Kubelet makes this one. If it is missing, node.kubeletDirectory is wrong, and the pod's events say so.
      - name: registry
        hostPath: {path: {{ printf "%s/plugins_registry" $kubelet | quote }}, type: Directory}
      - name: cdi
        hostPath: {path: /var/run/cdi, type: DirectoryOrCreate}
      - name: pod
        emptyDir: {medium: Memory, sizeLimit: 1Mi}
      - name: tmp
        emptyDir: {medium: Memory, sizeLimit: 16Mi}
      {{- if $mock }}
      - name: mock
        hostPath: {path: /run/gpuslice-mock, type: DirectoryOrCreate}
      {{- else }}
      # All of /, because the GPU Operator mounts its driver root late, and device files may lie outside it.
      - name: host
        hostPath: {path: /, type: Directory}
      {{- end }}
