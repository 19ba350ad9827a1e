"""Records who holds and uses which GPUs, and tells each namespace of its own. Start at `accountant.py`."""
