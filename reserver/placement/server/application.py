"""Puts the WSGI application together."""

import contextlib
import logging
import os
import threading
from collections.abc import Iterable
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from oslo_config import cfg
from oslo_middleware import cors, http_proxy_to_wsgi

from reserver import conf
from reserver.conf import Settings
from reserver.errors import BadInput, Unavailable
from reserver.model import validation
from reserver.placement.routes import Api
from reserver.placement.server import auth, body, request_log
from reserver.placement.server.metrics import Meters
from reserver.placement.server.policy import Policy
from reserver.placement.server.refusal import refusal
from reserver.worker.service import open_ledger

LOG = logging.getLogger(__name__)

_TURN_SECONDS, _FINISH_SECONDS = 30, 2
_BOTH_WAYS = ["X-Auth-Token", "X-Openstack-Request-Id", "OpenStack-API-Version"]
_IDENTITY = ["X-Identity-Status", "X-Roles", "X-Service-Catalog", "X-User-Id", "X-Tenant-Id"]


class Application:
    """It may be made before a fork: it holds no connection or thread until its first call."""

    def __init__(self, settings: Settings, meters: Meters | None = None) -> None:
        options = conf.read(settings.files)
        self._settings, self._meters, self._policy = settings, meters, Policy(options)
        self._apis: dict[int, Api] = {}  # by process id
        self._lock = threading.Lock()
        self._turns = threading.Semaphore(settings.placement_api_threads)
        # From the inside out. The body is read only once the caller is known.
        app = body.buffered(self._in_turn, settings.placement_api_max_request_body_size)
        app = auth.authenticated(app, settings.placement_api_auth_strategy, options)
        try:
            app = _with_cors(request_log.faults_hidden(app), options)
            app = request_log.logged(app, meters.observe if meters else None)
            self._app = _behind_proxy(app, options)
        except (cfg.Error, ValueError) as error:
            raise BadInput(f"configuration: {validation.storable(str(error))}") from None
        _check_ledger(settings)

    def __call__(self, environ: WSGIEnvironment, start: StartResponse) -> Iterable[bytes]:
        return self._app(environ, start)

    def api(self) -> Api:
        """This process's own, with its own connections to the ledger."""
        with self._lock:
            if (process := os.getpid()) not in self._apis:
                ledger = open_ledger(self._settings)
                if self._meters:
                    self._meters.watch(ledger)
                self._apis[process] = Api(ledger, self._policy.authorize)
            return self._apis[process]

    def finish(self) -> None:
        """Before this process ends, record the failed requests that are still waiting."""
        if api := self._apis.get(os.getpid()):
            api.failures.flush(_FINISH_SECONDS)

    def _in_turn(self, environ: WSGIEnvironment, start: StartResponse) -> Iterable[bytes]:
        if not self._turns.acquire(timeout=_TURN_SECONDS):
            return refusal(503, "The service is too busy. Nothing was changed.")(environ, start)
        try:
            return self.api()(environ, start)
        finally:
            self._turns.release()


def _with_cors(app: WSGIApplication, options: cfg.ConfigOpts) -> WSGIApplication:
    cors.set_defaults(
        allow_headers=[*_BOTH_WAYS, *_IDENTITY],
        expose_headers=[*_BOTH_WAYS, "X-Subject-Token", "X-Service-Token"],
        allow_methods=["GET", "PUT", "POST", "DELETE", "PATCH"],
    )
    wrapped = cors.CORS(app, options)
    return wrapped if options.cors.allowed_origin else app


def _behind_proxy(app: WSGIApplication, options: cfg.ConfigOpts) -> WSGIApplication:
    wrapped = http_proxy_to_wsgi.HTTPProxyToWSGI(app, options)
    return wrapped if options.oslo_middleware.enable_proxy_headers_parsing else app


def _check_ledger(settings: Settings) -> None:
    with contextlib.closing(open_ledger(settings)) as ledger:
        if settings.notifications_enabled and not ledger.notifies:
            LOG.warning("[notifications] enabled has no effect without [DEFAULT] transport_url")
        try:
            return ledger.check_writable()
        except Unavailable as error:
            problem = str(error)  # oslo.log would repeat it in a line that is logged here
    LOG.error("%s; until that is mended, calls that need it get status 503", problem)
