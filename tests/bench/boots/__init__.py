"""The sections that boot on hosts of Reserver's own."""
