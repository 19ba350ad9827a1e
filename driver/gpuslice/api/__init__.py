"""Typed Kubernetes objects, quantities, and our own names and configuration. No I/O."""
