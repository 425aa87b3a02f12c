"""The programs: argument parsing, output and wiring."""
