"""Lists every layout of a request, as Placement's API asks. Start reading at listing.py."""
