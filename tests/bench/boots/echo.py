"""A bare oslo.messaging server and client, with that library's own settings."""

import contextlib
import logging
import sys

import oslo_messaging as messaging
from oslo_config import cfg

from tests.integration.cloud import Process, until

TARGET = messaging.Target(topic="echo")


class Echo:
    def echo(self, context, value):
        return value


@contextlib.contextmanager
def serving(cloud):
    """A function that sends its argument to a server in another process, on the cloud's bus."""
    command = [sys.executable, "-m", __name__, cloud.transport_url]
    server = Process("echo", command, cloud.folder / "echo.log")
    cloud.processes.append(server)
    until(server.is_ready, what="the echo server")
    transport = _transport(cloud.transport_url)
    client = messaging.get_rpc_client(transport, TARGET)
    try:
        yield lambda value: client.call({}, "echo", value=value)
    finally:
        transport.cleanup()
        server.stop()


def _transport(url):
    for name in "oslo_messaging", "oslo.messaging":
        logging.getLogger(name).setLevel(logging.ERROR)
    return messaging.get_rpc_transport(cfg.ConfigOpts(), url)


if __name__ == "__main__":
    server = messaging.get_rpc_server(_transport(sys.argv[1]), TARGET(server="echo"), [Echo()])
    server.start()
    print("the echo server is ready", flush=True)
    server.wait()
