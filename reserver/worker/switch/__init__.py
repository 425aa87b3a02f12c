"""The switch from a Placement service and back: whole imports, exports, and what guards them."""
