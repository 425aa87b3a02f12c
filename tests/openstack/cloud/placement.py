"""A real reserver-placement of several processes, on a PostgreSQL ledger of its own."""

import configparser
import contextlib
import json
import subprocess
import uuid

from reserver.ledger import migrate
from tests import services
from tests.integration.cloud import PROGRAMS
from tests.openstack.cloud import processes
from tests.servers import free_port

ADMIN = {"X-Auth-Token": "admin", "OpenStack-API-Version": "placement 1.39"}


@contextlib.contextmanager
def running(folder, settings=None):
    """`settings` is {section: {option: value}}, over the defaults here."""
    with services.database("postgresql", folder) as url:
        migrate.upgrade(url)
        placement = Placement(folder, url, settings or {})
        try:
            placement.start()
            yield placement
        finally:
            placement.kill()


class Placement:
    def __init__(self, folder, ledger_url, settings):
        bind = f"127.0.0.1:{free_port()}"
        self.url, self.ledger_url, self.config = (
            f"http://{bind}",
            ledger_url,
            folder / "reserver.conf",
        )
        parser = configparser.ConfigParser(interpolation=None)
        parser.read_dict(
            {
                "DEFAULT": {"state_path": folder / "state"},
                "database": {"connection": ledger_url},
                "placement_api": {"bind": bind, "auth_strategy": "noauth2", "workers": 3},
            }
        )
        parser.read_dict(settings)
        with self.config.open("w") as file:
            parser.write(file)
        command = [PROGRAMS / "reserver-placement", "--config-file", self.config]
        self.daemon = processes.Daemon(
            "reserver-placement", command, folder, processes.environment()
        )

    def start(self):
        self.daemon.start()
        self.daemon.wait_until(lambda: processes.answers(self.url))

    def kill(self):
        self.daemon.kill()

    def call(self, method, path, body=None):
        return processes.call(self.url, method, path, body, ADMIN)

    def providers(self):
        """{name: UUID}"""
        found = self.call("GET", "/resource_providers")["resource_providers"]
        return {each["name"]: each["uuid"] for each in found}

    def consumers(self):
        """{consumer's UUID: names of the providers on which it has allocations}"""
        found = {}
        for name, provider in self.providers().items():
            path = f"/resource_providers/{provider}/allocations"
            for each in self.call("GET", path)["allocations"]:
                found.setdefault(each, set()).add(name)
        return found

    def closed_to(self, group):
        """The names of the providers that refuse a new member of this anti-affinity group."""
        closed = set()
        for name, provider in self.providers().items():
            path = f"/allocations/{uuid.uuid4()}"
            claim = {
                "allocations": {provider: {"resources": {"VCPU": 1}}},
                "mappings": {"": [provider], "_group_anti-affinity_1": [group]},
                "project_id": "project",
                "user_id": "user",
                "consumer_generation": None,
                "consumer_type": "INSTANCE",
            }
            try:
                self.call("PUT", path, claim)
            except processes.HttpError as error:
                if error.status != 409:
                    raise
                closed.add(name)
            else:
                self.call("DELETE", path)
        return closed

    def reserver(self, *words):
        """The JSON of a command on this ledger, whatever its exit status."""
        command = [PROGRAMS / "reserver", "--config-file", self.config, *words, "-f", "json"]
        done = subprocess.run(command, capture_output=True, text=True, env=processes.environment())
        assert done.stdout, done.stderr
        return json.loads(done.stdout)
