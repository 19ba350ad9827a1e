"""Suspends idle slices and those that are asked to be, and wakes them."""
