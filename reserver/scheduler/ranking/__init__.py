"""Filters and weighs hosts, with the built-in rules and with plug-ins."""
