"""Knows which slices are suspended, and who has a right to the room on each GPU."""
