"""Carries out the controller's grants, which resize, suspend and resume slices, and reports on the slices."""
