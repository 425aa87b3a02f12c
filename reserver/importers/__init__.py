"""Reads the files and services from which operators import hosts and flavors."""
