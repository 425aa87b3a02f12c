"""Reserver's data and its rules. Nothing here does I/O."""
