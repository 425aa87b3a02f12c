"""Endpoints and clients, over the bus or in one process."""
