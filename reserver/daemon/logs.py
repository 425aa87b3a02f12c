"""What every daemon's log has in common."""

import logging

from reserver import conf
from reserver.conf import Settings
from reserver.model.states import ENDED
from reserver.model.storage.events import StateChange
from reserver.model.storage.records import ReservationRecord

LOG = logging.getLogger(__name__)

# Reserver chooses the kind of queue itself, and keeps many calls in flight on purpose.
_NOISE = ("Quorum queues are disabled", "Number of call queues")


def set_up(settings: Settings, *, debug: bool = False) -> None:
    from oslo_log import log

    options = conf.read(settings.files, log.register_options)
    options.set_default("use_stderr", True)
    if debug:
        options.set_override("debug", True)
    log.setup(options, "reserver")
    logging.getLogger("amqp").setLevel(logging.ERROR)  # it warns at every clean stop
    for handler in logging.getLogger().handlers:
        handler.addFilter(lambda record: not str(record.msg).startswith(_NOISE))


def log_state_change(change: StateChange) -> None:
    """Callers' text goes through %r, so that it cannot forge a line or drive a terminal."""
    record = change.record
    if not isinstance(record, ReservationRecord):
        if change.event == "evicting" and record.eviction:
            LOG.info("instance %s is being evicted: reason=%r", record.id, record.eviction.reason)
        line = "instance %s is %s: reservation=%s"
        LOG.debug(line, record.id, record.state, record.reservation_id)
        return
    level = logging.INFO if record.state in ENDED else logging.DEBUG
    if LOG.isEnabledFor(level):
        why = f" cause={record.cause} reason={record.reason!r}" if record.cause else ""
        line = "reservation %s is %s: request_id=%r kind=%s project=%r key=%r%s"
        whose = record.request_id, record.kind, record.project, record.key
        LOG.log(level, line, record.id, record.state, *whose, why)
