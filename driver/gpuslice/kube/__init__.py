"""The API client, informers, leases and events."""
