"""The agent on each host. Read `agent` first, and `driver` to add a hypervisor."""
