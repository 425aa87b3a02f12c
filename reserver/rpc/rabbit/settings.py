"""Reads and checks a transport_url, and the section [oslo_messaging_rabbit]."""

import os
import ssl
from collections.abc import Sequence
from typing import Any

import oslo_messaging as messaging
from oslo_config import cfg
from oslo_messaging import opts

from reserver import conf
from reserver.errors import BadInput

SECTION = "oslo_messaging_rabbit"

_SCHEMES = ("rabbit", "kombu", "kombu+amqp")
_METRICS = "oslo_messaging_metrics"
_DEFAULTS = {
    # The broker decides these two, unless the operator has.
    "rabbit_quorum_queue": None,
    "rabbit_transient_quorum_queue": None,
    "rabbit_qos_prefetch_count": 16,
    # One is taken for as long as a message is being sent, and none is made until it is needed.
    "rpc_conn_pool_size": 100,
    # Each command leaves a reply queue, which the broker deletes after this many seconds.
    "rabbit_transient_queues_ttl": 10,
    # A caller that died must not keep one of the server's threads for a minute.
    "kombu_missing_consumer_retry_timeout": 10,
}
_TLS_FILES = {"ssl_ca_file": "ca_certs", "ssl_cert_file": "certfile", "ssl_key_file": "keyfile"}


def parse_url(url: str) -> Any:
    try:
        parsed = messaging.TransportURL.parse(cfg.ConfigOpts(), url)
    except (messaging.InvalidTransportURL, ValueError):
        # Its own message quotes the URL, password and all.
        raise BadInput("transport_url: expected rabbit://user:password@host:port/vhost") from None
    if not parsed.hosts:
        parsed.hosts.append(messaging.TransportHost("localhost", None, "guest", "guest"))
    return parsed


def read_options(url: Any, files: Sequence[str], heartbeat: int) -> cfg.ConfigOpts:
    """Return options for one transport. As in oslo.messaging, the URL's query overrides them."""
    if url.transport not in _SCHEMES:
        raise BadInput("transport_url: must begin with rabbit://")
    if not all(0 < (host.port or 1) < 2**16 for host in url.hosts):
        raise BadInput("transport_url: a port must be from 1 to 65535")
    options = with_metrics_options(conf.read(files))
    for option in dict(opts.list_opts())[SECTION]:
        conf.value(options, SECTION, option)
    for name, default in _DEFAULTS.items():
        options.set_default(name, default, SECTION)
    for name, text in url.query.items():
        try:
            options.set_override(name, text, SECTION)
        except cfg.NoSuchOptError:
            raise BadInput(f"transport_url: {name!r} is not an option of [{SECTION}]") from None
        except ValueError as error:
            raise BadInput(f"transport_url: {name}: {error}") from None
    if not 0 < options[SECTION].heartbeat_timeout_threshold < heartbeat:
        options.set_override("heartbeat_timeout_threshold", heartbeat, SECTION)
    rabbit = options[SECTION]
    if rabbit.rabbit_quorum_queue and rabbit.rabbit_ha_queues:
        raise BadInput(f"[{SECTION}] rabbit_ha_queues: cannot be set with rabbit_quorum_queue")
    if rabbit.ssl:
        _check_tls_files(rabbit)
    return options


def with_metrics_options(options: cfg.ConfigOpts) -> cfg.ConfigOpts:
    """oslo.messaging 17 reads these from a transport's options, but neither registers them there
    nor lists them. So with that release, its metrics are off."""
    if listed := dict(opts.list_opts()).get(_METRICS):
        options.register_opts(listed, _METRICS)
    else:
        options.register_opt(cfg.BoolOpt("metrics_enabled"), _METRICS)
        options.set_override("metrics_enabled", False, _METRICS)
    return options


def tls(options: Any, hostname: str) -> dict[str, Any] | bool:
    """Return py-amqp's `ssl` argument."""
    if not options["ssl"]:
        return False
    arguments = {theirs: options[ours] for ours, theirs in _TLS_FILES.items() if options[ours]}
    if options["ssl_ca_file"]:
        arguments |= {"cert_reqs": ssl.CERT_REQUIRED, "server_hostname": hostname}
    for name in ("tls_minimum_version", "tls_maximum_version"):
        if version := name in options and options[name]:
            arguments[name] = ssl.TLSVersion[f"TLSv{version.replace('.', '_')}"]
    return arguments or True


def _check_tls_files(options: Any) -> None:
    """Python's own errors name neither the file nor the setting."""
    for name in _TLS_FILES:
        if options[name] and not os.access(options[name], os.R_OK):
            raise BadInput(f"[{SECTION}] {name}: cannot read {options[name]}")
    authority, certificate, key = (options[name] for name in _TLS_FILES)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        if authority:
            context.load_verify_locations(authority)
    except OSError:
        raise BadInput(f"[{SECTION}] ssl_ca_file: {authority} is not a PEM certificate") from None
    try:
        if certificate:
            context.load_cert_chain(certificate, key, password="")
    except OSError:
        raise BadInput(
            f"[{SECTION}] ssl_cert_file and ssl_key_file: expected a PEM certificate in "
            f"{certificate}, and its key, with no passphrase, in {key or certificate}"
        ) from None
