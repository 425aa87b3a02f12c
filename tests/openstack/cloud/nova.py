"""A real Nova: its API, a conductor, two scheduler workers, and six computes with no hypervisor.

It has its own databases on MariaDB and its own virtual host. Its API takes the caller's identity
from the headers in ADMIN, so there is no Keystone.
"""

import contextlib
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import sqlalchemy as sa

from tests import services
from tests.integration.cloud import until
from tests.openstack.cloud import processes, stand_ins
from tests.servers import free_port

HOSTS = [f"host{number}" for number in range(1, 7)]
ADMIN = {
    "X-Auth-Token": "admin",
    "X-User-Id": "user",
    "X-Project-Id": "project",
    "X-Roles": "admin,service,member,reader",
    "OpenStack-API-Version": "compute 2.94",
}
# The arguments of `Nova.act`.
MOVES = {
    "migrate": ("migrate", None),
    "resize": ("resize", {"flavorRef": "2"}),
    "live-migrate": ("os-migrateLive", {"host": None, "block_migration": "auto"}),
    "evacuate": ("evacuate", {}),
}
FILTERS = "ComputeFilter,ServerGroupAntiAffinityFilter,ServerGroupAffinityFilter"
# As in the manual.
GROUP_FILTER = f"""
[filter_scheduler]
available_filters = nova.scheduler.filters.all_filters
available_filters = reserver.nova.GroupFilter
enabled_filters = {FILTERS},GroupFilter
"""
_SETTINGS = """
[DEFAULT]
transport_url = {transport_url}
my_ip = 127.0.0.1
host = control
state_path = {folder}
compute_driver = hypervisor.Driver
allow_resize_to_same_host = true
rpc_response_timeout = 180
service_down_time = 600
# The last of these says when a service has begun to listen.
default_log_levels = amqp=WARN,oslo.messaging=INFO,stevedore=WARN,nova.service=DEBUG
[api_database]
connection = {api}
[database]
connection = {cell1}
[oslo_concurrency]
lock_path = {folder}/locks
[conductor]
workers = 1
[scheduler]
workers = 2
[filter_scheduler]
enabled_filters = {filters}
# Otherwise one test's failed build would change the next test's order of hosts.
build_failure_weight_multiplier = 0
[quota]
instances = -1
cores = -1
ram = -1
server_groups = -1
[vnc]
enabled = false
[glance]
endpoint_override = {others}
[cinder]
endpoint_template = {others}/v3
[neutron]
auth_type = admin_token
token = admin
endpoint = {others}
endpoint_override = {others}
[placement]
auth_type = admin_token
token = admin
endpoint = {placement}
endpoint_override = {placement}
"""
# Nova's WSGI application parses sys.argv, and would refuse gunicorn's flags.
_WSGI = "import sys\ndel sys.argv[1:]\nfrom nova.wsgi.osapi_compute import application\n"
_LISTENING = "Join ServiceGroup"


@contextlib.contextmanager
def running(folder, placement_url):
    with contextlib.ExitStack() as stack:
        nova = Nova(folder, stack, placement_url)
        nova.start()
        yield nova


def at_once(function, items):
    items = list(items)
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(function, items))


class Nova:
    def __init__(self, folder, stack, placement_url):
        self.folder, self._stack, self._programs = folder, stack, processes.programs("nova")
        self._bind = f"127.0.0.1:{free_port()}"
        self.url = f"http://{self._bind}/v2.1"
        self.relay, self.daemons = stand_ins.Relay(placement_url), {}
        self._env = processes.environment(
            OS_NOVA_DISABLE_EVENTLET_PATCHING="true", OS_NOVA_CONFIG_DIR=str(folder)
        )

    def start(self):
        databases = {name: self._database() for name in ("api", "cell0", "cell1")}
        self._configure(databases)
        self._manage("api_db", "sync")
        self._manage("cell_v2", "map_cell0", "--database_connection", databases["cell0"])
        self._manage("cell_v2", "create_cell", "--name", "cell1")
        self._manage("db", "sync")
        self._add("conductor", "nova-conductor", "--config-file", "nova.conf")
        flags = f"--bind {self._bind} --threads 8 --timeout 300 --no-control-socket"
        self._add("api", "gunicorn", *flags.split(), "nova_wsgi:application")
        self._add("scheduler", "nova-scheduler", *_files("scheduler"))
        launcher = processes.ROOT / "tests/openstack/in_nova/compute.py"
        for host in HOSTS:
            (self.folder / host).mkdir()
            settings = f"[DEFAULT]\nhost = {host}\nstate_path = {self.folder / host}\n"
            (self.folder / f"{host}.conf").write_text(settings)
            self._add(host, "python", "-P", launcher, *_files(host))
        self.daemons["api"].start()
        self.restart("conductor")
        self.restart(*HOSTS)
        self._manage("cell_v2", "discover_hosts")
        self._restart_scheduler(GROUP_FILTER)
        for size in (1, 2):
            flavor = {"id": size, "name": f"f{size}", "vcpus": size, "ram": 512, "disk": 1}
            self.call("POST", "/flavors", {"flavor": flavor})

    def restart(self, *names):
        for name in names:
            self.daemons[name].kill()
            self.daemons[name].start()
        for name in names:
            daemon, workers = self.daemons[name], 2 if name == "scheduler" else 1
            daemon.wait_until(lambda d=daemon, n=workers: d.log().count(_LISTENING) >= n)

    @contextlib.contextmanager
    def without_filter(self):
        self._restart_scheduler("")
        try:
            yield
        finally:
            self._restart_scheduler(GROUP_FILTER)

    @contextlib.contextmanager
    def broken(self, *hosts):
        """Every build on these hosts fails, and goes on to an alternate."""
        with contextlib.ExitStack() as stack:
            for host in hosts:
                (mark := self.folder / host / "broken").touch()
                stack.callback(mark.unlink)
            yield

    @contextlib.contextmanager
    def disabled(self, *hosts):
        """The scheduler sends nothing to these hosts."""
        with contextlib.ExitStack() as stack:
            for host in hosts:
                self.set_service(host, status="disabled")
                stack.callback(self.set_service, host, status="enabled")
            yield

    @contextlib.contextmanager
    def down(self, *hosts):
        """Nova takes these hosts for dead. It undoes that only once their evacuations are over."""
        for host in hosts:
            self.set_service(host, forced_down=True)
        try:
            yield
        finally:
            self.delete_servers()
            for host in hosts:
                self.set_service(host, forced_down=False)

    def call(self, method, path, body=None):
        return processes.call(self.url, method, path, body, ADMIN)

    def group(self, policy, **rules):
        group = {"name": "group", "policy": policy} | ({"rules": rules} if rules else {})
        return self.call("POST", "/os-server-groups", {"server_group": group})["server_group"]["id"]

    def boot(self, group=None, flavor=1, **fields):
        """The id of a new server, which is still being built."""
        server = {"name": "server", "imageRef": str(uuid.uuid4()), "networks": "none"}
        body = {"server": server | {"flavorRef": str(flavor)} | fields}
        if group:
            body["os:scheduler_hints"] = {"group": group}
        return self.call("POST", "/servers", body)["server"]["id"]

    def members(self, count, policy="anti-affinity", **rules):
        """A new group, and {id: host} of its running members."""
        group = self.group(policy, **rules)
        self.boot(group, min_count=count, max_count=count)
        ids = self.call("GET", f"/os-server-groups/{group}")["server_group"]["members"]
        servers = self.settled()
        assert [servers[each][0] for each in ids] == ["ACTIVE"] * count
        return group, {each: servers[each][1] for each in ids}

    def act(self, server, action, arguments=None):
        self.call("POST", f"/servers/{server}/action", {action: arguments})

    def settled(self):
        """{id: (status, host)} of all servers, once none is busy."""

        def idle():
            servers = self.call("GET", "/servers/detail")["servers"]
            busy = any(s["status"] == "BUILD" or s["OS-EXT-STS:task_state"] for s in servers)
            if busy:
                time.sleep(0.3)  # Nova's answer is costly, and Nova needs the CPU.
            return not busy and [servers]

        (servers,) = until(idle, 240, f"Nova in {self.folder} to finish with its servers")
        return {each["id"]: (each["status"], each["OS-EXT-SRV-ATTR:host"]) for each in servers}

    def confirm(self, server):
        self.act(server, "confirmResize")
        self.finished(server)

    def revert(self, server):
        self.act(server, "revertResize")
        self.finished(server)

    def latest_request(self, server):
        """The id that `openstack server event list` shows first."""
        path = f"/servers/{server}/os-instance-actions"
        return self.call("GET", path)["instanceActions"][0]["request_id"]

    def finished(self, server):
        """Waits for all steps of the server's latest action, which go on after its new status."""
        path = f"/servers/{server}/os-instance-actions/{self.latest_request(server)}"

        def done():
            time.sleep(0.3)
            events = self.call("GET", path)["instanceAction"]["events"]
            if not (events and all(each["finish_time"] for each in events)):
                return False
            # Between two steps none is open, but then the server has a task.
            self.settled()
            return self.call("GET", path)["instanceAction"]["events"] == events

        until(done, 240, f"Nova in {self.folder} to finish with {server}")

    def delete_servers(self):
        for each in self.settled():
            self.call("DELETE", f"/servers/{each}")
        until(lambda: not self.settled(), 240, "the servers to be deleted")

    def set_service(self, host, **fields):
        found = self.call("GET", f"/os-services?binary=nova-compute&host={host}")["services"]
        self.call("PUT", f"/os-services/{found[0]['id']}", fields)

    def late_checks(self):
        """How many lines of the logs say that a compute found a group's policy broken."""
        logs = (path.read_text(errors="replace") for path in self.folder.glob("*.log"))
        return sum(log.count("instance group policy was violated") for log in logs)

    def _database(self):
        url = sa.make_url(self._stack.enter_context(services.database("mariadb", self.folder)))
        with services.engine(services.SERVERS["mariadb"]).connect() as connection:
            connection.exec_driver_sql(f"ALTER DATABASE {url.database} CHARACTER SET utf8")
        return url.set(drivername="mysql+pymysql").render_as_string(hide_password=False)

    def _configure(self, databases):
        enter = self._stack.enter_context
        settings = _SETTINGS.format(
            transport_url=enter(services.virtual_hosts())[0],
            others=enter(stand_ins.serving(stand_ins.glance_and_neutron)),
            placement=enter(stand_ins.serving(self.relay)),
            folder=self.folder,
            filters=FILTERS,
            **databases,
        )
        (self.folder / "nova.conf").write_text(settings)
        paste = (self._programs.parent / "etc/nova/api-paste.ini").read_text()
        (self.folder / "api-paste.ini").write_text(paste.replace(" authtoken ", " "))
        (self.folder / "nova_wsgi.py").write_text(_WSGI)

    def _restart_scheduler(self, settings):
        (self.folder / "scheduler.conf").write_text(settings)
        self.restart("scheduler")

    def _manage(self, *words):
        command = [self._programs / "nova-manage", "--config-file", "nova.conf", *words]
        processes.run(*command, env=self._env, cwd=self.folder)

    def _add(self, name, program, *words):
        command = [self._programs / program, *words]
        self.daemons[name] = processes.Daemon(name, command, self.folder, self._env)
        self._stack.callback(self.daemons[name].kill)


def _files(name):
    return "--config-file", "nova.conf", "--config-file", f"{name}.conf"
