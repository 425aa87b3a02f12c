"""The parts of `Reader`."""
