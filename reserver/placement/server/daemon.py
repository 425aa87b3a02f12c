"""reserver-placement: a gunicorn master, which serves nothing itself, and its processes."""

import logging
import os
import re
import resource
import shutil
import socket
import tempfile
from collections.abc import Iterable
from typing import Any
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from gunicorn import glogging
from gunicorn.app.base import BaseApplication

from reserver.conf import Settings
from reserver.daemon import threads
from reserver.errors import BadInput
from reserver.model import validation
from reserver.placement.server.application import Application
from reserver.placement.server.connections import Process
from reserver.placement.server.metrics import Meters

LOG = logging.getLogger(__name__)

_BACKLOG = 4096
_MOST_FILES, _OWN_FILES, _MOST_THREADS = 32768, 128, 1000  # in each process
_IDLE_SECONDS = 120  # nova-compute calls once a minute


class Daemon(BaseApplication):
    """`run` serves until SIGTERM or SIGINT, and ends with SystemExit in every process."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        api = _listen("[placement_api] bind", *_address(settings.placement_api_bind))
        self._url, listeners = _url(api), [api]
        self._folder, self._meters, self._metrics_port = None, None, None
        if settings.metrics_port is not None:
            if settings.metrics_port == api.getsockname()[1]:
                raise BadInput("[metrics] port: must differ from that of [placement_api] bind")
            name = "[metrics] address and port"
            listeners.append(_listen(name, settings.metrics_address, settings.metrics_port))
            self._metrics_port = listeners[1].getsockname()[1]
            self._folder = tempfile.mkdtemp(prefix="reserver-metrics-")
            self._meters = Meters(self._folder)
        try:
            self._application = Application(settings, self._meters)
        except BadInput:
            self._remove_metrics()
            raise
        self._binds = [f"fd://{each.detach()}" for each in listeners]
        self._master_gone, self._master_alive = os.pipe()
        super().__init__()

    def load_config(self) -> None:
        files = _raise_file_limit() - _OWN_FILES
        busy = min(_MOST_THREADS, files // 4)  # they are started as they are needed
        options = {
            "bind": self._binds,
            "backlog": _BACKLOG,
            "workers": self.settings.placement_api_workers,
            "worker_class": Process,
            "threads": busy,
            "worker_connections": files - busy,  # a thread may need a file to wait on its socket
            "keepalive": _IDLE_SECONDS,
            "timeout": 120,
            "graceful_timeout": threads.STOP_SECONDS,
            "limit_request_line": 8190,  # the most that gunicorn allows
            "forwarded_allow_ips": "",  # [oslo_middleware] decides about a proxy's headers
            "control_socket_disable": True,
            "logger_class": _Logger,
            "when_ready": lambda _: self._announce(),
            "worker_exit": lambda _master, _process: self._application.finish(),
            "on_exit": lambda _: self._remove_metrics(),
        }
        for name, value in options.items():
            self.cfg.set(name, value)

    def load(self) -> WSGIApplication:
        """Each process calls this after the fork."""
        os.close(self._master_alive)
        threads.start("master", self._end_with_master)
        threads.start("fleet", self._application.api().cache.fill)
        return self._by_port

    def _by_port(self, environ: WSGIEnvironment, start: StartResponse) -> Iterable[bytes]:
        # A thread for the metrics in the master would be running whenever it forks.
        if self._meters and environ["gunicorn.socket"].getsockname()[1] == self._metrics_port:
            return self._meters.scrape(environ, start)
        return self._application(environ, start)

    def _end_with_master(self) -> None:
        """gunicorn's processes would go on serving for a while, and keep the port."""
        os.read(self._master_gone, 1)
        self._remove_metrics()
        os._exit(1)

    def _remove_metrics(self) -> None:
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _announce(self) -> None:
        if self._meters:
            LOG.info(
                "metrics are on %s, port %d", self.settings.metrics_address, self._metrics_port
            )
        if self.settings.connection is None:
            line = "[database] connection is not set, so the ledger is this machine's own: %s"
            LOG.warning(line, self.settings.ledger_url)
        LOG.info("reserver-placement is ready at %s", self._url)


class _Logger(glogging.Logger):
    """Sends gunicorn's warnings through oslo.log."""

    def setup(self, cfg: Any) -> None:
        self.error_log.propagate = True
        self.error_log.setLevel(logging.WARNING)
        self.error_log.addFilter(_without_context)


def _without_context(record: logging.LogRecord) -> bool:
    record.context = None  # oslo.log would add the ids of the thread's previous call
    return True


def _address(bind: str) -> tuple[str, int]:
    found = re.fullmatch(r"(?:\[(.+)\]|([^:]+)):([0-9]{1,5})", bind or "")
    if not found or int(found[3]) > 65535:
        raise BadInput(
            "[placement_api] bind: expected an address and a port, such as 127.0.0.1:8778 or "
            f"[::1]:8778, not {validation.quoted(bind or '')}"
        )
    return found[1] or found[2], int(found[3])


def _listen(setting: str, address: str, port: int) -> socket.socket:
    """gunicorn would try a port that is in use for five seconds, and log each try."""
    try:
        family, *_, place = socket.getaddrinfo(address, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(place, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        number = getattr(error, "errno", None) or 0
        why = os.strerror(number) if number > 0 else "not an address"
        where = f"{validation.quoted(address)}, port {port}"
        raise BadInput(f"{setting}: cannot listen on {where}: {why}") from None


def _url(listener: socket.socket) -> str:
    address, port = listener.getsockname()[:2]
    return f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"


def _raise_file_limit() -> int:
    """Every compute node keeps a connection open, and the usual soft limit is 1024 files."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft = _MOST_FILES if hard == resource.RLIM_INFINITY else min(hard, _MOST_FILES)
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    return soft
