"""Readers for the files that operators bring."""
