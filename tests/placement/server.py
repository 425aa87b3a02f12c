"""A real OpenStack Placement on a throwaway database, and a small client for it."""

import contextlib
import http.client
import json
import os
import socket
import subprocess
import tempfile
import uuid
from pathlib import Path
from urllib.parse import urlencode

import msgspec
import sqlalchemy as sa

from tests import services
from tests.placement import translate

VENV = Path(os.environ.get("PLACEMENT_VENV", Path(__file__).parents[2] / ".venv-placement"))
HEADERS = {
    "X-Auth-Token": "admin",
    "OpenStack-API-Version": "placement 1.39",
    "Accept": "application/json",
    "Content-Type": "application/json",
}
# Those that refer to others come last.
TABLES = (
    "placement_aggregates",
    "resource_providers",
    "inventories",
    "resource_provider_traits",
    "resource_provider_aggregates",
)


def installed():
    """The folder of the programs in Placement's environment."""
    programs = VENV.absolute() / "bin"
    if not (programs / "placement-manage").exists():
        services.missing(f"no Placement in {VENV}: run `make {VENV.name}/.stamp`")
    return programs


@contextlib.contextmanager
def placement(workers=1, database="postgresql", settings=""):
    """A client of a new, empty Placement, which is stopped and dropped afterwards."""
    programs = installed()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        url = stack.enter_context(services.database(database, folder))
        config = folder / "placement.conf"
        config.write_text(
            "[api]\nauth_strategy = noauth2\n[placement_database]\n"
            f"connection = {url.replace('postgresql://', 'postgresql+psycopg2://')}\n"
            f"sqlite_synchronous = false\n{settings}"
        )
        log = stack.enter_context(open(folder / "log", "w"))
        run = {
            "env": os.environ | {"OS_PLACEMENT_CONFIG_DIR": str(folder)},
            "cwd": folder,
            "stdout": log,
            "stderr": log,
        }
        try:
            sync = [programs / "placement-manage", "--config-file", config, "db", "sync"]
            subprocess.run(sync, check=True, **run)
            # Gunicorn inherits the socket, so nobody can take the port, and calls wait for it.
            with socket.create_server(("127.0.0.1", 0)) as listener:
                port, fd = listener.getsockname()[1], listener.fileno()
                # The default kind of worker closes every connection.
                flags = f"--bind fd://{fd} --workers {workers} --worker-class gthread --timeout 600"
                flags += " --keep-alive 3600 --graceful-timeout 2 --no-control-socket"
                command = [programs / "gunicorn", *flags.split(), "placement.wsgi.api:application"]
                server = stack.enter_context(subprocess.Popen(command, pass_fds=[fd], **run))
            stack.callback(server.terminate)
            client = stack.enter_context(contextlib.closing(Client(port, url)))
            client.pid = server.pid
            client.call("GET", "/")
        except (OSError, subprocess.CalledProcessError) as error:
            said = (folder / "log").read_text()[-3000:]
            raise RuntimeError(f"Placement did not start:\n{said}") from error
        yield client


class PlacementError(Exception):
    def __init__(self, status, text):
        super().__init__(f"{status}: {text}")
        self.status = status


class Client:
    """One keep-alive connection. Give each thread a `copy` of its own."""

    def __init__(self, port, database):
        self.port, self.database = port, database
        self.url = f"http://127.0.0.1:{port}"
        self.pid = None  # of gunicorn's master
        self.paths = {}  # of the loaded providers, by uuid
        self._http = http.client.HTTPConnection("127.0.0.1", port, timeout=600)
        self._engine = sa.create_engine(services.engine(database).url)
        self._schema = sa.MetaData()
        self._declared = set()

    def copy(self):
        other = Client(self.port, self.database)
        other.paths = self.paths
        return other

    def close(self):
        self._http.close()
        self._engine.dispose()

    def call(self, method, path, body=None):
        self._http.request(method, path, body if body is None else json.dumps(body), HEADERS)
        response = self._http.getresponse()
        text = response.read()
        if response.status >= 400:
            raise PlacementError(response.status, f"{method} {path}: {text.decode()}")
        return json.loads(text) if text else None

    def declare(self, classes=(), traits=()):
        """Placement rejects a custom name that it has not been told of, even in a query."""
        for kind, names in ("resource_classes", classes), ("traits", traits):
            for name in sorted(names):
                if name.startswith("CUSTOM_") and (kind, name) not in self._declared:
                    self.call("PUT", f"/{kind}/{name}")
                    self._declared.add((kind, name))

    def load(self, hosts):
        """Make `hosts` the whole fleet, with nothing in use. A provider's name is its path.

        This writes Placement's tables, since its API takes four calls for each provider.
        """
        nodes = [(host, path, each) for host in hosts for path, each in host.providers()]
        self.declare(
            {name for _, _, each in nodes for name in each.inventory},
            {name for _, _, each in nodes for name in each.traits},
        )
        with self._engine.begin() as db:
            if not self._schema.tables:
                self._schema.reflect(db, only=TABLES)
            for table in ("allocations", "consumers", *reversed(TABLES)):
                db.exec_driver_sql(f"DELETE FROM {table}")
            classes = dict(db.exec_driver_sql("SELECT name, id FROM resource_classes").all())
            traits = dict(db.exec_driver_sql("SELECT name, id FROM traits").all())
            for table, rows in zip(TABLES, _rows(nodes, classes, traits), strict=True):
                if rows:
                    db.execute(self._schema.tables[table].insert(), rows)
            for table in TABLES[:2]:
                sequence = f"pg_get_serial_sequence('{table}', 'id')"
                db.exec_driver_sql(f"SELECT setval({sequence}, max(id)) FROM {table}")
            if len(nodes) > 100:
                db.exec_driver_sql("ANALYZE")
        self.paths.clear()
        self.paths.update({translate.provider_uuid(path): path for _, path, _ in nodes})

    def allocate(self, allocations, project="default"):
        """Claim for a new consumer and return its uuid. Status 409 means no room or a lost race."""
        consumer = str(uuid.uuid4())
        body = {
            "allocations": {
                translate.provider_uuid(path): {"resources": resources}
                for path, resources in allocations.items()
            },
            "project_id": project,
            "user_id": "admin",
            "consumer_generation": None,
            "consumer_type": "INSTANCE",
        }
        self.call("PUT", f"/allocations/{consumer}", body)
        return consumer

    def candidates(self, request, limit=None):
        """Each (allocations, mappings), by path, that Placement offers for one instance."""
        found = []
        for query in translate.queries(request):
            query += [("limit", limit)] if limit else []
            answer = self.call("GET", f"/allocation_candidates?{urlencode(query)}")
            found += translate.candidates(request, answer, self.paths)
        return found


def _rows(nodes, class_ids, trait_ids):
    """The rows of each of TABLES."""
    ids, aggregate_ids = {}, {}
    providers, inventories, traits, members = [], [], [], []
    for number, (host, path, provider) in enumerate(nodes, 1):
        ids[path], own = number, {"resource_provider_id": number}
        providers.append(
            {
                "id": number,
                "uuid": translate.provider_uuid(path),
                "name": path,
                "generation": 0,
                "root_provider_id": ids[host.name],
                "parent_provider_id": ids.get(path.rpartition("/")[0]),
            }
        )
        for name, inventory in provider.inventory.items():
            fields = msgspec.structs.asdict(inventory)
            inventories.append(own | fields | {"resource_class_id": class_ids[name]})
        traits += [own | {"trait_id": trait_ids[name]} for name in provider.traits]
        for each in [translate.EVERYTHING, *translate.aggregates(host, host.aggregates)]:
            aggregate = aggregate_ids.setdefault(each, len(aggregate_ids) + 1)
            members.append(own | {"aggregate_id": aggregate})
    aggregates = [{"id": number, "uuid": each} for each, number in aggregate_ids.items()]
    return aggregates, providers, inventories, traits, members
