"""OpenStack Placement's HTTP API, served from the ledger."""
