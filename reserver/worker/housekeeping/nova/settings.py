"""Turns the section [nova] into a client."""

from collections.abc import Iterable, Sequence

from keystoneauth1 import exceptions, loading
from oslo_config import cfg

from reserver import conf
from reserver.errors import BadInput
from reserver.worker.housekeeping.nova.client import Nova

_GROUP = "nova"
_CALL_SECONDS = 60


def client(files: Sequence[str]) -> Nova | None:
    """None if the section is not set. It sends nothing yet."""
    options = conf.read(files)
    common = _read(options, _GROUP, loading.get_auth_common_conf_options())
    section = str(common["auth_section"] or _GROUP)
    auth_type = _read(options, section, loading.get_auth_common_conf_options())["auth_type"]
    if not auth_type:
        given = _read(options, _GROUP, conf.NOVA_ACCESS)
        if section != _GROUP or any(given.values()):
            raise BadInput(f"[{section}] auth_type: is missing; it is usually password")
        return None
    try:
        plugin = _read(options, section, loading.get_auth_plugin_conf_options(str(auth_type)))
        if "auth_url" in plugin and not plugin["auth_url"]:
            raise BadInput(f"[{section}] auth_url: is missing")
        session = _read(options, _GROUP, loading.get_session_conf_options())
        adapter = _read(options, _GROUP, loading.get_adapter_conf_options(include_deprecated=False))
        return Nova(
            loading.load_adapter_from_conf_options(
                options,
                _GROUP,
                session=loading.load_session_from_conf_options(
                    options,
                    _GROUP,
                    auth=loading.load_auth_from_conf_options(options, _GROUP),
                    timeout=session["timeout"] or _CALL_SECONDS,
                    app_name="reserver",
                    redirect=False,  # A redirect would take the token along, wherever it leads.
                ),
                service_type=adapter["service_type"] or "compute",
                interface=adapter["valid_interfaces"] or ["internal", "public"],
            ),
            conf.value(options, _GROUP, conf.NOVA_DEADLINE),
        )
    except exceptions.NoMatchingPlugin:
        raise BadInput(f"[{section}] auth_type: keystoneauth has no {auth_type!r}") from None
    except (exceptions.ClientException, TypeError) as error:
        raise BadInput(f"[{_GROUP}]: {error}") from None


def _read(options: cfg.ConfigOpts, group: str, wanted: Iterable[cfg.Opt]) -> dict[str, object]:
    """One by one, so that an error names the option and quotes no secret."""
    values = {each.dest: conf.value(options, group, each) for each in wanted}
    for name in ("auth_url", "endpoint", "endpoint_override"):
        if "@" in str(values.get(name)):  # keystoneauth logs its URLs
            raise BadInput(f"[{group}] {name}: must not contain a user or a password")
    return values
