"""Errors meant for a person. Each message names the object, the cause and the mend."""


class GpusliceError(Exception):
    """Something could not be done. The command line prints the message, and exits with status 1."""


class BadInput(GpusliceError):
    """What the user gave us is wrong, and trying again will not help. Exit status 2."""
