"""The worker: it answers calls, runs the flows and cleans up. `service` puts its parts together."""
