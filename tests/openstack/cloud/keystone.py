"""A real Keystone, and the `openstack` command."""

import contextlib
import getpass
import grp
import os
import subprocess

from tests import services
from tests.openstack.cloud import processes
from tests.servers import free_port

PASSWORD = "a-password-for-tests"
_SETTINGS = """
[database]
connection = {database}
[fernet_tokens]
key_repository = {folder}/keys
[fernet_receipts]
key_repository = {folder}/keys
[credential]
key_repository = {folder}/keys
[identity]
password_hash_rounds = 4
"""
# Keystone's WSGI application parses sys.argv, and would refuse gunicorn's flags.
_WSGI = "import sys\ndel sys.argv[1:]\nfrom keystone.wsgi.api import application\n"


@contextlib.contextmanager
def running(folder):
    """It has the user `admin` in the project `admin`."""
    programs, bind = processes.programs("keystone"), f"127.0.0.1:{free_port()}"
    env, url = processes.environment(OS_KEYSTONE_CONFIG_DIR=str(folder)), f"http://{bind}/v3"

    def manage(*words):
        command = [programs / "keystone-manage", "--config-file", "keystone.conf", *words]
        processes.run(*command, env=env, cwd=folder)

    with services.database("postgresql", folder) as database:
        database = database.replace("postgresql://", "postgresql+psycopg2://")
        (folder / "keystone.conf").write_text(_SETTINGS.format(database=database, folder=folder))
        (folder / "keystone_wsgi.py").write_text(_WSGI)
        group = grp.getgrgid(os.getgid()).gr_name
        manage("db_sync")
        manage("fernet_setup", "--keystone-user", getpass.getuser(), "--keystone-group", group)
        urls = [f"--bootstrap-{kind}-url={url}" for kind in ("public", "internal")]
        manage("bootstrap", "--bootstrap-password", PASSWORD, *urls)
        flags = f"--bind {bind} --threads 4 --timeout 300 --no-control-socket"
        command = [programs / "gunicorn", *flags.split(), "keystone_wsgi:application"]
        daemon = processes.Daemon("keystone", command, folder, env)
        try:
            daemon.start()
            daemon.wait_until(lambda: processes.answers(url))
            yield Keystone(folder, url)
        finally:
            daemon.kill()


class Keystone:
    def __init__(self, folder, url):
        self.folder, self.url = folder, url
        self._admin = {"X-Auth-Token": self.token("admin")}

    def credentials(self, user):
        """The options of keystoneauth's password plug-in."""
        return {
            "auth_type": "password",
            "auth_url": self.url,
            "username": user,
            "password": PASSWORD,
            "project_name": "admin",
            "user_domain_id": "default",
            "project_domain_id": "default",
        }

    def openstack(self, user, *words):
        options = {f"OS_{key.upper()}": value for key, value in self.credentials(user).items()}
        env = processes.environment(HOME=str(self.folder), **options)
        command = [processes.programs("keystone") / "openstack", *words]
        return subprocess.run(command, env=env, cwd=self.folder, capture_output=True, text=True)

    def token(self, user):
        done = self.openstack(user, "token", "issue", "-f", "value", "-c", "id")
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def call(self, method, path, body=None, **headers):
        return processes.call(self.url, method, path, body, self._admin | headers)

    def add_user(self, name, role):
        user = self.call("POST", "/users", {"user": {"name": name, "password": PASSWORD}})["user"]
        (project,) = self.call("GET", "/projects?name=admin")["projects"]
        (role,) = self.call("GET", f"/roles?name={role}")["roles"]
        self.call("PUT", f"/projects/{project['id']}/users/{user['id']}/roles/{role['id']}")

    def add_endpoint(self, kind, url):
        service = self.call("POST", "/services", {"service": {"type": kind, "name": kind}})
        endpoint = {"service_id": service["service"]["id"], "interface": "public", "url": url}
        self.call("POST", "/endpoints", {"endpoint": endpoint})
