"""Checks that slices hold on this machine's GPU, and the workloads that do it."""
