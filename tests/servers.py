"""A database and a broker of a test's own, which it is free to restart and to kill."""

import contextlib
import os
import pwd
import random
import secrets
import shutil
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import ClassVar

import amqp
import sqlalchemy as sa

from tests import services
from tests.integration.cloud import until

_PATH = f"{os.environ['PATH']}:/usr/sbin"
_INSTALLED = Path(os.environ.get("TEST_SERVERS", Path(__file__).parents[1] / ".venv-servers"))
_PORTS_GIVEN = set()  # their servers may not listen yet


class Server:
    """A foreground process. Root hands it to the server's own account."""

    def __init__(self, folder, account=None):
        self.folder, self._process, self._as = folder, None, {}
        folder.mkdir()
        if account and os.getuid() == 0:
            user = pwd.getpwnam(account)
            os.chown(folder, user.pw_uid, user.pw_gid)
            self._as = {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []}
        self.env = {"PATH": _PATH, "HOME": str(folder), "LANG": "C.UTF-8"}

    def spawn(self, *command):
        with (self.folder / "server.log").open("ab") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            options = {"start_new_session": True, **streams, **self._as}
            return subprocess.Popen(command, env=self.env, cwd=self.folder, **options)

    def run(self, *command):
        if self.spawn(*command).wait():
            raise RuntimeError(f"{command[0]} failed: see {self.folder}/server.log")

    def start(self):
        def answers():
            # PostgreSQL exits for as long as the children of a killed server live.
            if self._process is None or self._process.poll() is not None:
                self._process = self.spawn(*self.command)
            try:
                self.probe()
            except (OSError, sa.exc.DBAPIError, amqp.AMQPError):
                return False
            return True

        until(answers, 120, f"the server in {self.folder}")

    def stop(self, kill=False):
        if self._process:
            self._process.send_signal(signal.SIGKILL if kill else self.clean_stop)
            self._process.wait(120)

    def close(self):
        self.stop(kill=True)


class PostgreSQL(Server):
    clean_stop = signal.SIGINT

    def __init__(self, folder):
        super().__init__(folder, "postgres")
        port, data = free_port(), folder / "data"
        found = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
        programs = Path(found).resolve().parent
        self.run(programs / "initdb", "-D", data, "-U", "postgres", "-A", "trust", "--no-sync")
        self.command = [programs / "postgres", "-D", data, "-h", "127.0.0.1", "-p", str(port)]
        self.command += ["-k", folder]
        self.url = f"postgresql://postgres@127.0.0.1:{port}/postgres"

    def probe(self):
        services.engine(self.url).connect().close()


class MariaDB(Server):
    clean_stop = signal.SIGTERM

    def __init__(self, folder):
        super().__init__(folder, "mysql")
        port, own = free_port(), ["--no-defaults", f"--datadir={folder}/data"]
        self.run("mariadb-install-db", *own, "--auth-root-authentication-method=normal")
        self.command = ["mariadbd", *own, "--bind-address=127.0.0.1", f"--port={port}"]
        self.command += [f"--socket={folder}/socket", f"--pid-file={folder}/pid"]
        self._server = f"mysql://root@127.0.0.1:{port}/"
        self.url = f"{self._server}reserver"

    def probe(self):
        with services.engine(self._server).connect() as connection:
            connection.exec_driver_sql("CREATE DATABASE IF NOT EXISTS reserver")


class MySQL(Server):
    """MySQL 8 with no TLS. `url` has a password, which it then takes only under its RSA key."""

    clean_stop = signal.SIGTERM

    def __init__(self, folder):
        super().__init__(folder)
        port, user = free_port(), pwd.getpwuid(os.getuid()).pw_name
        own = [installed("mysql8") / "bin/mysqld", "--no-defaults", f"--datadir={folder}/data"]
        own += [f"--user={user}", "--skip-log-bin", "--innodb-flush-method=nosync"]
        self.run(*own, "--initialize-insecure")
        self.command = [*own, "--bind-address=127.0.0.1", f"--port={port}", "--mysqlx=OFF"]
        self.command += [f"--socket={folder}/socket", "--tls-version="]
        self.root = f"mysql://root@127.0.0.1:{port}/"
        self.url = f"mysql://reserver:s3cret-word@127.0.0.1:{port}/reserver"

    def probe(self):
        with services.engine(self.root).connect() as connection:
            for statement in (
                "CREATE DATABASE IF NOT EXISTS reserver",
                "CREATE USER IF NOT EXISTS reserver IDENTIFIED BY 's3cret-word'",
                "GRANT ALL ON `reserver%%`.* TO reserver",
            ):
                connection.exec_driver_sql(statement)


class PgBouncer(Server):
    """It pools by transaction, with `size` connections to the database at `server_url`."""

    clean_stop = signal.SIGTERM

    def __init__(self, folder, server_url, size=4):
        if not shutil.which("pgbouncer", path=_PATH):
            services.missing("PgBouncer is not installed")
        super().__init__(folder, "postgres")
        port, server = free_port(), sa.make_url(server_url)
        password = f" password={server.password}" if server.password else ""
        (folder / "pgbouncer.ini").write_text(
            f"[databases]\n{server.database} = host={server.host} port={server.port or 5432}"
            f" user={server.username}{password}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            f"auth_type = any\npool_mode = transaction\ndefault_pool_size = {size}\n"
            "server_round_robin = 1\n"
        )
        self.command = ["pgbouncer", "pgbouncer.ini"]
        self.url = server.set(host="127.0.0.1", port=port).render_as_string(hide_password=False)

    def probe(self):
        services.engine(self.url).connect().close()


class RabbitMQ(Server):
    """Its port mapper, cookie and settings are its own too, so it can meet no other node.

    It is the machine's RabbitMQ, or the one in `home`, such as `installed("rabbitmq4")`.
    """

    clean_stop = signal.SIGTERM

    def __init__(self, folder, settings="", home=None, peer=None):
        """A node of a cluster shares the port mapper and the cookie of its `peer`."""
        super().__init__(folder, "rabbitmq")
        self.port = free_port()
        self.node = f"campaign{self.port}@localhost"
        self.url = f"rabbit://guest:guest@127.0.0.1:{self.port}/"
        self.configure(settings)
        (folder / "rabbitmq-env.conf").touch()
        (folder / "plugins").write_text("[].\n")
        self._cookie = peer._cookie if peer else secrets.token_hex()
        (cookie := folder / ".erlang.cookie").write_text(self._cookie)
        cookie.chmod(0o400)
        os.chown(cookie, folder.stat().st_uid, folder.stat().st_gid)
        self.env |= {
            "ERL_EPMD_ADDRESS": "127.0.0.1",
            "ERL_EPMD_PORT": peer.env["ERL_EPMD_PORT"] if peer else str(free_port()),
            "ERL_FLAGS": "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1}",
            "RABBITMQ_NODENAME": self.node,
            "RABBITMQ_DIST_PORT": str(free_port()),
            "RABBITMQ_CONF_ENV_FILE": f"{folder}/rabbitmq-env.conf",
            "RABBITMQ_CONFIG_FILE": f"{folder}/rabbitmq.conf",
            "RABBITMQ_ADVANCED_CONFIG_FILE": f"{folder}/advanced.config",
            "RABBITMQ_ENABLED_PLUGINS_FILE": f"{folder}/plugins",
            "RABBITMQ_MNESIA_BASE": f"{folder}/data",
            "RABBITMQ_LOG_BASE": f"{folder}/log",
            # Makes the script exec the server, so that the pid is the server's.
            "RABBITMQ_ALLOW_INPUT": "1",
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "-noinput +sbwt none +sbwtdcpu none",
        }
        # The scripts on the PATH would change to the machine's own account and folder.
        scripts = home / "lib/rabbitmq/sbin" if home else "/usr/lib/rabbitmq/bin"
        self.env["PATH"] = ":".join(map(str, [scripts, *([home / "bin"] if home else []), _PATH]))
        self.command = ["rabbitmq-server"]
        self._mapper = None if peer else self.spawn("epmd")

    def configure(self, settings):
        """These lines of rabbitmq.conf apply from the next start."""
        listener = f"listeners.tcp.local = 127.0.0.1:{self.port}\n"
        (self.folder / "rabbitmq.conf").write_text(listener + settings)

    def control(self, *words):
        """The lines that rabbitmqctl prints."""
        options = {"env": self.env, "cwd": self.folder, "text": True, "timeout": 60, **self._as}
        return subprocess.check_output(["rabbitmqctl", "--silent", *words], **options).splitlines()

    def probe(self):
        with amqp.Connection(f"127.0.0.1:{self.port}", connect_timeout=5):
            pass

    def close(self):
        super().close()
        if self._mapper:
            self._mapper.kill()
            self._mapper.wait()


class RabbitMQCluster:
    """Three nodes, and one `url` for them all. Each of `nodes` can be stopped and started."""

    # What the manual asks of every program that uses a cluster.
    SETTINGS: ClassVar = {
        "oslo_messaging_rabbit": {
            "rabbit_quorum_queue": True,
            "rabbit_transient_quorum_queue": True,
        }
    }

    def __init__(self, folder, settings="", home=None):
        folder.mkdir()
        first = RabbitMQ(folder / "node1", home=home)
        self.nodes = [first, *(RabbitMQ(folder / f"node{n}", "", home, first) for n in (2, 3))]
        settings += "cluster_formation.peer_discovery_backend = classic_config\n"
        for number, each in enumerate(self.nodes, 1):
            settings += f"cluster_formation.classic_config.nodes.{number} = {each.node}\n"
        for each in self.nodes:
            each.configure(settings)
        places = ",".join(f"guest:guest@127.0.0.1:{each.port}" for each in self.nodes)
        self.url = f"rabbit://{places}/"

    def start(self):
        """Start every node that is down, side by side, since a node may wait for the others."""
        with ThreadPoolExecutor() as pool:
            list(pool.map(RabbitMQ.start, self.nodes))
        running = ("eval", "length(rabbit_nodes:all_running()).")
        until(lambda: self.nodes[0].control(*running) == ["3"], what="the nodes to form a cluster")

    def stop(self, kill=False):
        for each in self.nodes:
            each.stop(kill)

    def close(self):
        for each in reversed(self.nodes):
            each.close()


DATABASES = {"postgresql": PostgreSQL, "mariadb": MariaDB}


def installed(name):
    """The folder into which `make test-infrastructure` installs a server from conda-forge."""
    if not (_INSTALLED / name).is_dir():
        services.missing(f"{name} is not in {_INSTALLED}: run `make test-infrastructure`")
    return (_INSTALLED / name).resolve()


def free_port():
    """Below the ephemeral range, so that no client takes it while its server is down."""
    while True:
        port = random.SystemRandom().randrange(10_000, 25_000)
        if port not in _PORTS_GIVEN:
            with contextlib.suppress(OSError), socket.socket() as probe:
                probe.bind(("127.0.0.1", port))
                _PORTS_GIVEN.add(port)
                return port
