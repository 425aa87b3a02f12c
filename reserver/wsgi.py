"""The Placement API, as `reserver.wsgi:application`, for a WSGI server of the operator's choice."""

import logging
import os

from oslo_config import cfg

from reserver import conf
from reserver.daemon import logs
from reserver.placement.server.application import Application

__all__ = ["application"]


def _config_files() -> list[str]:
    folder = os.environ.get("OS_RESERVER_CONFIG_DIR", "").strip()
    listed = os.environ.get("OS_RESERVER_CONFIG_FILES", "").split(";")
    names = [name for each in listed if (name := each.strip())]
    if folder or names:
        return [os.path.join(folder or "/etc/reserver", n) for n in names or ["reserver.conf"]]
    # Given no file, oslo.config would read one that is named after the server, such as uwsgi.conf.
    return cfg.find_config_files("reserver", "reserver-placement") or [os.devnull]


def _load() -> Application:
    settings = conf.load(*_config_files())
    logs.set_up(settings)
    if settings.metrics_port is not None:
        logging.getLogger(__name__).warning("[metrics] port: only reserver-placement serves it")
    return Application(settings)


application = _load()
