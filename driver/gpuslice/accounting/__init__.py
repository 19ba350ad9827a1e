"""Works out who held and used which GPUs. Start at `ledger.py`. No I/O, and the time is passed in.

Instants are whole milliseconds since 1970, and amounts are whole GPU milliseconds, so that sums are exact.
"""
