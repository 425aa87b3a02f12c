"""Settings: read once with oslo.config, then passed around as a frozen value."""

import dataclasses
import difflib
import os
import re
import socket
import urllib.parse
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from oslo_config import cfg, types

from reserver.errors import BadInput

_YEAR = 365 * 24 * 3600


def _seconds(name: str, default: float, text: str) -> cfg.Opt:
    return cfg.FloatOpt(name, default=default, min=0.01, max=10 * _YEAR, help=text)


_OPTIONS: dict[str, list[cfg.Opt]] = {
    "DEFAULT": [
        cfg.StrOpt(
            "transport_url",
            secret=True,
            help="The message bus, as rabbit://user:password@host:5672/vhost. Without it, each "
            "command does the whole job in its own process (embedded mode). The same option in a "
            "section [cell_NAME] gives that cell a bus of its own.",
        ),
        cfg.StrOpt(
            "state_path",
            sample_default="$XDG_DATA_HOME/reserver",
            help="The data folder, which holds the default ledger and the agent's state.",
        ),
        cfg.StrOpt(
            "host",
            sample_default="<this machine's name>",
            help="This machine's name. An agent serves the host of this name, and a worker's "
            "name begins with it.",
        ),
        _seconds("report_interval", 10, "Seconds between an agent's reports."),
        _seconds("service_down_time", 60, "Seconds without a report until a host is silent."),
    ],
    "database": [
        cfg.StrOpt(
            "connection",
            secret=True,
            help="The ledger, as a SQLAlchemy URL: postgresql://, mysql:// or sqlite:///. The "
            "default is a SQLite file in state_path.",
        ),
    ],
    "reservation": [
        _seconds("ttl", 300, "Seconds that a hold lasts, unless its request says otherwise."),
        _seconds(
            "confirm_timeout", 60, "Seconds that a host has to answer before another is tried."
        ),
        _seconds("lease", 15, "Seconds from a worker's last write until another may take over."),
        _seconds(
            "grace",
            60,
            "Seconds that a guest has to shut down when it is evicted, and at most half of its "
            "lifetime.",
        ),
        cfg.FloatOpt(
            "starve_after",
            default=600,
            min=0,
            max=10 * _YEAR,
            help="Seconds until the head of the queue earmarks hosts, or 0 for never.",
        ),
    ],
    "moves": [
        cfg.IntOpt(
            "per_host",
            default=2,
            min=1,
            help="The most moves in flight to or from one host. An affinity group counts as one.",
        ),
        _seconds(
            "live_timeout",
            900,
            "Seconds that a live move may copy for. It is then given up, and the guest runs on.",
        ),
        _seconds(
            "maintenance_lead",
            3600,
            "Seconds before a maintenance window that its hosts are emptied.",
        ),
    ],
    "cleanup": [
        _seconds("interval", 5, "Seconds between the passes of reserver-cleanup."),
        _seconds(
            "archive_after",
            7 * 24 * 3600,
            "Seconds that a reservation and its key are kept after its last claim is dropped.",
        ),
    ],
    "notifications": [
        cfg.BoolOpt(
            "enabled",
            default=False,
            help="Store a notification with each change of a reservation's or instance's state, "
            "and send it on the default bus. Use the same value for all workers and cleanup.",
        ),
        cfg.StrOpt("topic", default="versioned_notifications", help="The notifications' topic."),
    ],
    "metrics": [
        cfg.PortOpt("port", help="Serve Prometheus metrics on this port. Off unless set."),
        cfg.StrOpt("address", default="127.0.0.1", help="The address to serve metrics on."),
    ],
    "placement_api": [
        cfg.StrOpt(
            "bind",
            default="127.0.0.1:8778",
            help="The address and port on which reserver-placement listens.",
        ),
        cfg.StrOpt(
            "auth_strategy",
            default="keystone",
            choices=["keystone", "noauth2"],
            help="keystone checks each token, and needs [keystone_authtoken]. noauth2 believes "
            "every caller, and is only for trials.",
        ),
        cfg.IntOpt(
            "workers",
            default=2,
            min=1,
            max=256,
            help="The number of reserver-placement's processes that serve calls.",
        ),
        cfg.IntOpt(
            "threads",
            default=8,
            min=1,
            max=256,
            help="The most calls that one process works on at once. Others wait for their turn.",
        ),
        cfg.IntOpt(
            "max_request_body_size",
            default=1024 * 1024,
            min=1,
            help="The most bytes in a call's body. A larger one gets status 413.",
        ),
        _seconds("client_timeout", 30, "Seconds that a client has to send a call, once it begins."),
    ],
    "scheduler": [
        cfg.StrOpt(
            "driver",
            default="consistent",
            choices=["consistent", "optimistic"],
            help="With optimistic, the ledger does not guard the hosts' capacity. An overbooked "
            "host then refuses, and the boot tries another.",
        ),
        cfg.StrOpt(
            "strategy",
            default="spread",
            choices=["spread", "pack"],
            help="spread prefers the emptiest host, except that requests for devices fill the "
            "hosts that are in use. pack prefers the fullest host that fits.",
        ),
        cfg.ListOpt("filters", default=[], help="Filter plug-ins to run after the built-in ones."),
        cfg.Opt(
            "weighers",
            type=types.Dict(types.Float()),
            default={},
            help="Weighers and their multipliers, as name:2,other:-1. They add to the strategy's "
            "own or replace its multipliers, and 0 turns one off.",
        ),
    ],
    "compute": [
        cfg.StrOpt(
            "driver",
            choices=["simulated", "libvirt"],
            help="The hypervisor driver. Embedded mode defaults to simulated. reserver-compute "
            "needs a real driver here, or else --simulate.",
        ),
        cfg.StrOpt("cell", help="This host's cell. The agent uses that cell's bus."),
        cfg.StrOpt("libvirt_uri", default="qemu:///system", help="How to reach libvirt."),
        cfg.StrOpt(
            "image_path",
            sample_default="$state_path/images",
            help="The folder of the images that requests may name.",
        ),
        cfg.StrOpt(
            "disk_path",
            sample_default="$state_path/disks",
            help="The folder for the guests' disks.",
        ),
        cfg.StrOpt("libvirt_network", help="The libvirt network that guests join, if any."),
        cfg.FloatOpt(
            "shutdown_timeout",
            default=30,
            min=0,
            max=_YEAR,
            help="Seconds that a libvirt guest has to shut down when it is stopped, rebooted, "
            "moved or resized, before it is powered off. Keep it well below [reservation] "
            "confirm_timeout.",
        ),
        cfg.ListOpt(
            "devices",
            default=[],
            help="The devices that guests may have, each with its resource class. Name PCI devices "
            "by vendor and product (10de:20b5=PGPU) or by address (0000:81:00.0=PGPU), and "
            "mediated devices by type (nvidia-35=VGPU).",
        ),
        cfg.StrOpt(
            "dedicated_cpus",
            help="The CPUs that count as PCPU and not as VCPU, such as 4-15,20-31. Each is given "
            "to one vCPU of one guest.",
        ),
        cfg.StrOpt(
            "migration_uri",
            help="How other hosts' libvirt reaches this host's, such as "
            "qemu+tls://kvm-01.example.org/system. Without it, no guest moves here live.",
        ),
        cfg.HostAddressOpt(
            "migration_address",
            help="The address on which this host takes the memory of a guest that moves here live. "
            "By default libvirt listens on every address, and the source uses this host's name.",
        ),
        cfg.IntOpt(
            "migration_bandwidth",
            default=0,
            min=0,
            help="The most MiB a second for each live move from this host. 0 sets no limit.",
        ),
        cfg.IntOpt(
            "reserved_memory_mb",
            default=512,
            min=0,
            help="Memory that the libvirt driver keeps back for the host itself.",
        ),
    ],
}


_PREFIXED = ("notifications", "metrics", "placement_api")  # their fields begin with their names

# Only the audit reads [nova]. It takes all of keystoneauth's options, and these are the usual ones.
NOVA_ACCESS: list[cfg.Opt] = [
    cfg.StrOpt("auth_url", help="Keystone's URL."),
    cfg.StrOpt("username", help="A user with the admin role."),
    cfg.StrOpt("password", secret=True, help="That user's password."),
    cfg.StrOpt("user_domain_name", help="That user's domain."),
    cfg.StrOpt("project_name", help="The project in which the user has that role."),
    cfg.StrOpt("project_domain_name", help="That project's domain."),
    cfg.StrOpt("region_name", help="The region whose Nova uses this ledger."),
    cfg.StrOpt("endpoint_override", help="Nova's URL, up to /v2.1, in place of the catalog's."),
    cfg.StrOpt("cafile", help="The certificates to trust for HTTPS."),
]
NOVA_DEADLINE = _seconds(
    "audit_timeout", 480, "Seconds that Nova has for all the questions of one audit."
)
_NOVA_AUTH_TYPE = cfg.StrOpt(
    "auth_type",
    help="How the audit logs in to ask Nova, usually password. Without it, Nova is not asked. The "
    "section takes all of keystoneauth's options for a plug-in, a session and an adapter.",
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """The options above, by name."""

    files: tuple[str, ...]
    has_nova: bool  # whether there is a section [nova], which the audit reads from `files`
    transport_url: str | None = dataclasses.field(repr=False)
    cell_urls: Mapping[str, str] = dataclasses.field(repr=False)  # by lower-case cell name
    connection: str | None = dataclasses.field(repr=False)
    state_path: Path
    host: str
    report_interval: float
    service_down_time: float
    ttl: float
    confirm_timeout: float
    lease: float
    grace: float
    starve_after: float
    per_host: int
    live_timeout: float
    maintenance_lead: float
    archive_after: float
    interval: float
    notifications_enabled: bool
    notifications_topic: str
    metrics_port: int | None
    metrics_address: str
    placement_api_bind: str
    placement_api_auth_strategy: str
    placement_api_workers: int
    placement_api_threads: int
    placement_api_max_request_body_size: int
    placement_api_client_timeout: float
    scheduler_driver: str
    strategy: str
    filters: Sequence[str]
    weighers: Mapping[str, float]
    compute_driver: str | None
    cell: str | None
    libvirt_uri: str
    image_path: Path
    disk_path: Path
    libvirt_network: str | None
    shutdown_timeout: float
    devices: Sequence[str]
    dedicated_cpus: str | None
    migration_uri: str | None
    migration_address: str | None
    migration_bandwidth: int
    reserved_memory_mb: int

    @property
    def ledger_url(self) -> str:
        return self.connection or f"sqlite:///{self.state_path / 'ledger.sqlite'}"

    def agent_path(self, agent: str) -> Path:
        return self.state_path / "agents" / urllib.parse.quote(agent, safe="")[:250]

    def bus_of(self, cell: str | None) -> str | None:
        return self.cell_urls.get((cell or "").lower(), self.transport_url)


def list_opts() -> list[tuple[str, list[cfg.Opt]]]:
    """The entry point of oslo.config's sample generator."""
    return [*_OPTIONS.items(), ("nova", [_NOVA_AUTH_TYPE, *NOVA_ACCESS, NOVA_DEADLINE])]


def read(
    files: Sequence[str | os.PathLike[str]],
    register: Callable[[cfg.ConfigOpts], object] | None = None,
) -> cfg.ConfigOpts:
    """Read these files into a new oslo.config object. With no files, use the usual places."""
    conf = cfg.ConfigOpts()
    if register:
        register(conf)
    try:
        conf([f"--config-file={os.fspath(each)}" for each in files], project="reserver")
    except cfg.ConfigFileParseError as error:
        # The parser quotes the line, which may hold a password.
        line = re.search(r":(\d+), ", error.msg or "")
        where = f", line {line[1]}" if line else ""
        raise BadInput(f"{error.config_file}{where}: expected [section] or name = value") from None
    except UnicodeError:
        raise BadInput("the configuration file is not UTF-8 text") from None
    except (cfg.Error, OSError) as error:
        raise BadInput(f"configuration: {error}") from None
    return conf


def load(*files: str | os.PathLike[str]) -> Settings:
    conf = read(files)
    _refuse_misspellings(conf)
    values = {field: value(conf, group, option) for field, group, option in _fields()}
    if values["connection"] is None and "placement_database" in _sections(conf):
        # Otherwise Nova would be served from a new, empty SQLite ledger.
        raise BadInput("[placement_database]: the ledger's URL belongs in [database] connection")
    names = tuple(os.fspath(each) for each in files)
    has_nova = "nova" in _sections(conf)
    return _complete(values | {"files": names, "has_nova": has_nova, "cell_urls": _cell_urls(conf)})


def defaults(**overrides: Any) -> Settings:
    """Return the default settings, ignoring the user's files and variables."""
    values = {field: option.default for field, _, option in _fields()}
    return _complete(values | {"files": (), "has_nova": False, "cell_urls": {}} | overrides)


def _fields() -> Iterator[tuple[str, str, cfg.Opt]]:
    for group, options in _OPTIONS.items():
        for option in options:
            vague = option.dest == "driver" or group in _PREFIXED
            yield f"{group}_{option.dest}" if vague else option.dest, group, option


def _refuse_misspellings(conf: cfg.ConfigOpts) -> None:
    """Refuse only near misses, since the file may also hold other programs' options."""
    for file in conf.config_file:
        sections: dict[str, dict[str, Any]] = {}
        cfg.ConfigParser(os.path.expanduser(file), sections).parse()
        for section, options in _OPTIONS.items():
            known = [each.dest for each in options]
            for name in sorted(sections.get(section, {}).keys() - known):
                if close := difflib.get_close_matches(name, known, n=1, cutoff=0.88):
                    raise BadInput(f"[{section}] {name}: unknown option; did you mean {close[0]}?")


def _complete(values: dict[str, Any]) -> Settings:
    data_home = os.environ.get("XDG_DATA_HOME") or "~/.local/share"
    state_path = _path(values["state_path"] or f"{data_home}/reserver")
    values.update(
        state_path=state_path,
        host=values["host"] or socket.gethostname(),
        image_path=_path(values["image_path"] or state_path / "images"),
        disk_path=_path(values["disk_path"] or state_path / "disks"),
    )
    return Settings(**values)


def _path(path: str | Path) -> Path:
    return Path(path).expanduser().absolute()


def value(conf: cfg.ConfigOpts, group: str, option: cfg.Opt) -> Any:
    """Register the option and read it. A bad value raises BadInput."""
    conf.register_opt(option, None if group == "DEFAULT" else group)
    try:
        found = (conf if group == "DEFAULT" else conf[group])[option.dest]
    except (cfg.Error, ValueError) as error:
        # oslo.config puts the repr of the value's origin before what is wrong with it.
        words = " ".join(str(error).split()).rpartition(" is not valid: ")[2]
        problem = "write a $ as $$" if option.secret else words
        raise BadInput(f"[{group}] {option.dest}: {problem}") from None
    return None if found == "" else found


def _sections(conf: cfg.ConfigOpts) -> set[str]:
    """Those of the files and of the variables, in lower case."""
    variables = (re.fullmatch(r"OS_(.+)__.+", each) for each in os.environ)
    names = (*conf.list_all_sections(), *(match[1] for match in variables if match))
    return {each.lower() for each in names}


def _cell_urls(conf: cfg.ConfigOpts) -> dict[str, str]:
    option = cfg.StrOpt("transport_url", secret=True)
    return {
        section.removeprefix("cell_"): url
        for section in _sections(conf)
        if section.startswith("cell_") and (url := value(conf, section, option))
    }
