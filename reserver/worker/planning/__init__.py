"""Gives the planner the ledger's instances: for evacuations, rebalancing and resilience."""
