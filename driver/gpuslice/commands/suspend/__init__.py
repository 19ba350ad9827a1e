"""Suspends and resumes slices by hand, in a cluster or under a standalone agent."""
