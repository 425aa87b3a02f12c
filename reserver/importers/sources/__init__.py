"""Sources of hosts and flavors: OpenStack, libvirt, RVTools and tables that people keep."""
