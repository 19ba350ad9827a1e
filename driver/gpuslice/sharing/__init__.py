"""Token policy and memory ledger. No I/O; the clock is passed in."""
