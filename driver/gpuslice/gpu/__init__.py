"""The node's GPUs, as NVML shows them."""
