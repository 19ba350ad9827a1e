"""Moves slices' GPU state to host memory and back, with the driver's checkpoint calls."""
