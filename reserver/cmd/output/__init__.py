"""Prints results, as text for people and as JSON, YAML or CSV for programs."""
