"""A race-free virtual machine scheduler. The public modules are `client`, `errors` and `nova`."""
