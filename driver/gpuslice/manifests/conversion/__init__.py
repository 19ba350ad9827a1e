"""Converts pods and claims that were written for another GPU stack into ones that gpuslice serves."""
