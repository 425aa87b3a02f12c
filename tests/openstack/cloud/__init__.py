"""The servers that these tests start, all on loopback."""
