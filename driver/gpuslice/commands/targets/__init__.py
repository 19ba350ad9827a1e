"""Finds what `job/x`, `deploy x` and the like stand for, and the pods that belong to it."""
