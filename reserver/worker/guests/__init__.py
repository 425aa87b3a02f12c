"""Decisions about guests that exist already: their power, and those that Reserver did not make."""
