{{- if .Values.deviceClass.create }}
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: gpuslice.dev
  labels:
    {{- include "gpuslice.labels" . | nindent 4 }}
spec:
  selectors:
  # MIG instances cannot be sliced, so they need a class of their own.
  - cel:
      expression: device.driver == "gpuslice.dev" && device.attributes["gpuslice.dev"].type == "gpu"
{{- end }}
