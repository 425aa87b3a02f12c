"""The sections that make claims through the Placement API."""
