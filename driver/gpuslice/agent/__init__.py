"""Serves the shim. A process of its own, with no Kubernetes in it."""
