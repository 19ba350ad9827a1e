"""Decides where a pod and its claims go. No I/O."""
