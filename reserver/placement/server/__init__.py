"""What surrounds the API: tokens, policy, limits, logs, metrics and the HTTP server."""
