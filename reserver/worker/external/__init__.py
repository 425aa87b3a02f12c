"""External hosts and their consumers, in the terms of Placement's API, on the ledger's records."""
