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
{{- if .Values.deviceClass.nvidia }}
{{- if not .Values.controller.enabled }}
{{- fail "deviceClass.nvidia needs the controller, whose webhook converts the claims: set controller.enabled=true" }}
{{- end }}
---
# Claims on mig.nvidia.com move here. NVIDIA's own names are never taken, so its chart can be installed beside this.
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mig.gpuslice.dev
  labels:
    {{- include "gpuslice.labels" . | nindent 4 }}
spec:
  selectors:
  - cel:
      expression: device.driver == "gpuslice.dev" && device.attributes["gpuslice.dev"].type == "mig"
{{- end }}
