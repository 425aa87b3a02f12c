"""`reserver list` from start to finish, against the import of SQLAlchemy alone."""

import contextlib
import functools
import os
import statistics
import subprocess
import sys
import tempfile

from reserver.client import Client
from tests.bench import meters, workloads
from tests.integration import cloud as clouds

RESERVATIONS = 20


def measure(scale):
    commands = {"import": [sys.executable, "-c", "import sqlalchemy"]}
    with contextlib.ExitStack() as stack:
        for database in ("sqlite", "postgresql"):
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            cloud = stack.enter_context(clouds.running(folder, {}, database=database, bus=False))
            with Client.from_config(cloud.config()) as client:
                client.fleet_import({"hosts": [workloads.flat_host(n) for n in range(10)]})
                client.replay([workloads.FLAT_REQUEST] * RESERVATIONS)
            program = clouds.PROGRAMS / "reserver"
            commands[database] = [program, "--config-file", cloud.config(), "list"]
        # The first run of each byte-compiles what it imports, as an installation would have.
        env = os.environ | {"PYTHONPYCACHEPREFIX": f"{folder}/bytecode"}
        env.pop("PYTHONDONTWRITEBYTECODE", None)
        run = functools.partial(subprocess.run, env=env, check=True, stdout=subprocess.DEVNULL)
        _, *rounds = (
            {name: meters.timed(run, command)[0] for name, command in commands.items()}
            for _ in range(1 + scale.command_runs)
        )
    return {name: statistics.median(each[name] for each in rounds) for name in commands}
