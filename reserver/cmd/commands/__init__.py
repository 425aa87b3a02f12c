"""The commands of `reserver`. Related commands share a file."""
