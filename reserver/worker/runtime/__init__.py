"""The loop that flows share, their batched access to the ledger, and the timeouts."""
