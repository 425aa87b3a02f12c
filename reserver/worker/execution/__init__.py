"""Runs the flows, and gives them their ways to send orders and to wait for a turn."""
