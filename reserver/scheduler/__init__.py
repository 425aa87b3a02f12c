"""Chooses hosts from a snapshot of the fleet. Does no I/O."""
