"""The ledger's records, the working copy that rules change, and the write that results."""
