"""Reads the ledger and turns its records into results for callers. Nothing here needs a flow."""
