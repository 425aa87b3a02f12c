"""Tests that are too slow for CI, or need servers from conda-forge: `make test-infrastructure`."""
