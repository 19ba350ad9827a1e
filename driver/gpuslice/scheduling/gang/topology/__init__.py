"""Keeps a gang, its pod sets and their slices within the topology domains that they ask for."""
