"""Reports who held and used which GPUs. `history` gathers the pages, and `report` sums them."""
