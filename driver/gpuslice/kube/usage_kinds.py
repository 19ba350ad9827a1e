"""Lists the kinds in which the controller publishes usage."""

from gpuslice.api.names import CONFIG_API_VERSION
from gpuslice.api.usage import GPUUsage, UsageRecord
from gpuslice.kube.kinds import Kind

USAGES = Kind(CONFIG_API_VERSION, "GPUUsage", "gpuusages", GPUUsage)
RECORDS = Kind(CONFIG_API_VERSION, "GPUUsageRecord", "gpuusagerecords", UsageRecord)
CLUSTER_RECORDS = Kind(CONFIG_API_VERSION, "ClusterGPUUsageRecord", "clustergpuusagerecords", UsageRecord)
