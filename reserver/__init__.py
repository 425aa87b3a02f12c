"""A race-free virtual machine scheduler. The public modules are `client` and `errors`."""
