"""A real local cluster with mock GPUs."""
