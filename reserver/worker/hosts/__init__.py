"""Keeps the ledger's hosts current: imports, operators' commands, agents' reports and restores."""
