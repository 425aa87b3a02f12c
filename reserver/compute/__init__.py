"""The agent, its journal and the hypervisor drivers."""
