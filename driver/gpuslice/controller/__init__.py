"""Watches the cluster, asks `scheduling` and writes the answer; serves the webhook."""
