"""The only package that speaks SQL to the ledger."""
