"""Says why a request does not fit, and what would."""
