"""Lists the kinds in which the controller publishes usage."""

from gpuslice.api.names import CONFIG_API_VERSION
from gpuslice.api.usage import GPUUsage
from gpuslice.kube.kinds import Kind

USAGES = Kind(CONFIG_API_VERSION, "GPUUsage", "gpuusages", GPUUsage)
