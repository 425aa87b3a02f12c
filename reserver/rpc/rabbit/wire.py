"""The messages that oslo.messaging's RabbitMQ driver sends and expects, in envelope version 2.0."""

import dataclasses
import uuid
from typing import Any

import amqp
import kombu.compression
import msgspec
from oslo_serialization import jsonutils

# oslo.messaging's default, named here because a service's own transport may have another.
EXCHANGE = "openstack"
VERSION = "1.0"

_CONTEXT = "_context_"
_PERSISTENT = 2


class Call(msgspec.Struct, frozen=True):
    """How to answer a call. One with no `id` is a cast, which wants no reply."""

    id: str | None = msgspec.field(default=None, name="_msg_id")
    reply_queue: str | None = msgspec.field(default=None, name="_reply_q")
    heartbeat: float | None = msgspec.field(default=None, name="_timeout")
    unique_id: str | None = msgspec.field(default=None, name="_unique_id")


class Reply(msgspec.Struct, frozen=True):
    """One that is not `ending` is a heartbeat, which says that the call is still running."""

    id: str = msgspec.field(name="_msg_id")
    result: Any = None
    failure: str | None = None
    ending: bool = False


@dataclasses.dataclass(frozen=True)
class Request:
    method: str
    arguments: dict[str, Any]
    context: dict[str, Any]

    def fields(self, call: Call) -> dict[str, Any]:
        context = {f"{_CONTEXT}{key}": value for key, value in self.context.items()}
        what = {"method": self.method, "args": self.arguments, "version": VERSION}
        return what | context | msgspec.to_builtins(call)


def context_of(fields: dict[str, Any]) -> dict[str, Any]:
    return {k.removeprefix(_CONTEXT): v for k, v in fields.items() if k.startswith(_CONTEXT)}


def reply(call: Call, result: Any = None, error: BaseException | None = None) -> amqp.Message:
    failure = error and jsonutils.dumps(
        {
            "class": type(error).__name__,
            "module": type(error).__module__,
            "message": str(error),
            "args": error.args,
            "kwargs": {},
            "tb": [],
        }
    )
    return encode({"_msg_id": call.id, "result": result, "failure": failure, "ending": True})


def heartbeat(call: Call) -> amqp.Message:
    return encode({"_msg_id": call.id, "result": None, "failure": None, "ending": False})


def failure_of(failure: str) -> tuple[str, str]:
    """Return the name of the error's class, and its message."""
    fields = jsonutils.loads(failure)
    return fields["class"], fields["message"]


def encode(fields: dict[str, Any], seconds: float | None = None) -> amqp.Message:
    """The broker drops the message if nobody has taken it within `seconds`."""
    inner = jsonutils.dumps(fields | {"_unique_id": uuid.uuid4().hex})
    return amqp.Message(
        msgspec.json.encode({"oslo.version": "2.0", "oslo.message": inner}),
        content_type="application/json",
        content_encoding="utf-8",
        delivery_mode=_PERSISTENT,
        expiration=None if seconds is None else str(round(seconds * 1000)),
    )


def decode(message: amqp.Message) -> dict[str, Any]:
    body = message.body
    if compression := (message.headers or {}).get("compression"):
        body = kombu.compression.decompress(body, compression)
    return jsonutils.loads(msgspec.json.decode(body)["oslo.message"])


def lifetime(message: amqp.Message) -> float:
    """The seconds for which its caller was prepared to wait."""
    return float(message.properties.get("expiration", "inf")) / 1000
