"""Values, the two state machines, and the rules that move records through them."""
