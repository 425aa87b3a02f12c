"""One module for each resource of the API. `routes` says which function answers which call."""
