from tests.shim.machine import machine, own_machine, shared_machine

__all__ = ["machine", "own_machine", "shared_machine"]
