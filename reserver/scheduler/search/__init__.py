"""Finds a host for each instance, and the providers within that host."""
