"""Selects hosts: it joins the scheduler to the ledger's hosts, quotas and server groups."""
