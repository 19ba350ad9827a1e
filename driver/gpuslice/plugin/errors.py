"""The one kind of failure that the plugin waits out."""

from gpuslice.api.errors import GpusliceError


class NotYet(GpusliceError):
    """A claim cannot be prepared now, but may be in a moment: its room is still taken, say."""
