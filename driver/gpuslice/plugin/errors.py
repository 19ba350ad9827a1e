"""Defines the failures that the plugin waits out, or answers with."""

from gpuslice.api.errors import GpusliceError

# The reasons of the condition `Applied`, with which a grant is answered. `api.suspension` has the others.
RESIZED = "Resized"
NO_ROOM = "NoRoom"
MEMORY_IN_USE = "MemoryInUse"
NOT_RESIZABLE = "NotResizable"
NODE_TROUBLE = "NodeTrouble"


class NotYet(GpusliceError):
    """A claim cannot be prepared now, but may be in a moment: a device file is missing, say."""


class NoRoomYet(NotYet):
    """A claim cannot be prepared now, because other claims hold its room."""


class GrantRefused(GpusliceError):
    """A grant cannot be applied. `reason` is for its `Applied` condition."""

    def __init__(self, reason: str, message: str, *, retryable: bool = False) -> None:
        super().__init__(message)
        self.reason = reason
        self.retryable = retryable
