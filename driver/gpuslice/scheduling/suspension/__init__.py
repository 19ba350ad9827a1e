"""Decides when a running slice is suspended, and how a suspended one gets its room back."""
