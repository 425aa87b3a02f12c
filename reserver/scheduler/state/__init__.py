"""The fleet and the request, in the array forms that the scheduler computes on."""
