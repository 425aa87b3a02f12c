"""Finds out who is calling, and refuses a call that has no valid token."""

import logging
from collections.abc import Iterable
from typing import Any
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

import webob.exc
from keystoneauth1 import exceptions, loading
from keystonemiddleware import auth_token
from oslo_config import cfg
from oslo_context.context import RequestContext

from reserver import conf
from reserver.errors import BadInput
from reserver.model import validation
from reserver.placement.server.refusal import refusal

LOG = logging.getLogger(__name__)

CONTEXT = "reserver.context"  # the key of the caller's RequestContext in the WSGI environment

_GROUP = "keystone_authtoken"
# keystonemiddleware's own defaults wait for ever, and refuse every token that has access rules.
_DEFAULTS = {"http_connect_timeout": 10, "http_request_max_retries": 1, "service_type": "placement"}
_NO_TOKEN = "The call needs a valid token in the header X-Auth-Token."


def authenticated(app: WSGIApplication, strategy: str, options: cfg.ConfigOpts) -> WSGIApplication:
    def with_context(environ: WSGIEnvironment, start: StartResponse) -> Iterable[bytes]:
        context = environ[CONTEXT] = RequestContext.from_environ(environ)
        # With delay_auth_decision, keystonemiddleware lets a call through without a user.
        return (refusal(401, _NO_TOKEN) if context.user_id is None else app)(environ, start)

    checked = _keystone(with_context, options) if strategy == "keystone" else _noauth2(with_context)

    def call(environ: WSGIEnvironment, start: StartResponse) -> Iterable[bytes]:
        is_version_document = environ.get("PATH_INFO", "") in ("", "/")
        return (app if is_version_document else checked)(environ, start)

    return call


def _noauth2(app: WSGIApplication) -> WSGIApplication:
    """Believe the token, which is USER or USER:PROJECT, and the headers that Keystone would set."""
    LOG.warning("[placement_api] auth_strategy is noauth2, so any caller can act as an admin")

    def call(environ: WSGIEnvironment, start: StartResponse) -> Iterable[bytes]:
        if (token := environ.get("HTTP_X_AUTH_TOKEN")) is None:
            return refusal(401, _NO_TOKEN)(environ, start)
        user, _, project = token.partition(":")
        environ["HTTP_X_USER_ID"] = user
        environ.setdefault("HTTP_X_ROLES", "admin" if user == "admin" else "")
        if not environ.get("HTTP_OPENSTACK_SYSTEM_SCOPE"):
            environ["HTTP_X_TENANT_ID"] = project or user
        return app(environ, start)

    return call


def _keystone(app: WSGIApplication, options: cfg.ConfigOpts) -> WSGIApplication:
    for option in dict(auth_token.list_opts())[_GROUP]:
        conf.value(options, _GROUP, option)
    try:
        log_in = loading.load_auth_from_conf_options(options, _GROUP)
        if log_in is None:
            raise BadInput(
                f"[{_GROUP}] auth_type: is not set. Tokens are checked with Keystone, so copy this "
                "section from placement.conf, or set [placement_api] auth_strategy = noauth2 for "
                "a trial"
            )
        # Without this address, even a call with no token would wait for Keystone to name it.
        address = {"www_authenticate_uri": getattr(log_in, "auth_url", None)}
        for name, value in (_DEFAULTS | address).items():
            options.set_default(name, value, _GROUP)
        return _TokenCheck(app, {"oslo_config_config": options})
    except (exceptions.ClientException, auth_token.ConfigurationError) as error:
        raise BadInput(f"[{_GROUP}]: {validation.storable(str(error))}") from None
    except (cfg.Error, ValueError):  # its text may quote a part of the password
        raise BadInput(f"[{_GROUP}]: a value cannot be read; write a $ as $$") from None


class _TokenCheck(auth_token.AuthProtocol):
    """keystonemiddleware, with its refusals in Placement's form."""

    def process_request(self, request: webob.Request) -> Any:
        try:
            return super().process_request(request)
        except webob.exc.HTTPUnauthorized as error:
            where = {"WWW-Authenticate": error.headers["WWW-Authenticate"]}
            return refusal(401, _NO_TOKEN, headers=where)
        except webob.exc.HTTPServiceUnavailable:
            pass  # keystonemiddleware has logged the cause
        except exceptions.ClientException as error:
            LOG.error("cannot check a token with Keystone: %s", validation.storable(str(error)))
        return refusal(503, "The token cannot be checked with Keystone. The log says why.")
