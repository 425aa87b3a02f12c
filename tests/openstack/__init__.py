"""Real Nova and Keystone on reserver-placement. `make test-openstack` runs these tests."""
