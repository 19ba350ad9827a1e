"""gpuslice shares GPUs between Kubernetes pods. Every Python module here is internal."""

__version__ = "0.1.0"
