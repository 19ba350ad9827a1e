"""Defines the error for a request that makes sense, but that cannot be converted as it stands."""

from gpuslice.api.errors import BadInput


class Unconvertible(BadInput):
    """The object must stay as it is. The command names it and converts the rest, and a webhook refuses it."""
