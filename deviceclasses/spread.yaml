# Slices of this class go to the emptiest GPU instead of being packed, so each has more idle time to borrow.
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: spread
  annotations: {gpuslice.dev/placement: spread}
spec:
  selectors:
  - cel:
      expression: device.driver == "gpuslice.dev" && device.attributes["gpuslice.dev"].type == "gpu"
