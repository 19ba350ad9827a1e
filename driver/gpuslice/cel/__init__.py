"""Device selectors. No I/O."""
