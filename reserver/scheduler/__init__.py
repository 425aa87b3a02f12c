"""Chooses hosts from a snapshot of the fleet. It does no I/O. Start reading at scheduler.py.

A request's shape (state/) selects a cached ranking of the hosts (ranking/, which holds the filters
and weighers). search/ solves the best host's provider tree, and diagnosis/ explains a rejection.
"""
