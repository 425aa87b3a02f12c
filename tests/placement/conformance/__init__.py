"""Checks that our HTTP API is Placement's: its own gabbi cases, and random sequences of calls."""
