"""The part of the audit that compares the ledger's consumers with what Nova's API says."""
