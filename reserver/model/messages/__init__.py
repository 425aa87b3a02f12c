"""What crosses the bus: orders and reports for agents, and results for callers."""
