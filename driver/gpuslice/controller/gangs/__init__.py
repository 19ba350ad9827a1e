"""Follows each gang: queues it once whole, follows its losses, and ends a partial one."""

from gpuslice.controller.gangs.tracker import GangTracker

__all__ = ["GangTracker"]
