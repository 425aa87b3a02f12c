"""Nova's fake hypervisor, with resizes on one host and with builds that a test can fail."""

from pathlib import Path

from nova import conf, exception
from nova.virt import fake


class Driver(fake.FakeDriverWithoutFakeNodes):
    capabilities = fake.FakeDriver.capabilities | {"supports_migrate_to_same_host": True}

    def spawn(self, *args, **kwargs):
        if Path(conf.CONF.state_path, "broken").exists():
            raise exception.ComputeResourcesUnavailable(reason="The test broke this host")
        super().spawn(*args, **kwargs)
