"""Estimates how much a placement would fragment a host's devices."""
