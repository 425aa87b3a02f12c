"""A daemon waits for a database that is down."""

import signal
import socket

from tests.integration.cloud import running, until


def test_a_daemon_whose_database_is_down_says_so_and_still_stops_cleanly(tmp_path):
    with socket.socket() as closed, running(tmp_path) as cloud:
        closed.bind(("127.0.0.1", 0))  # ours, and never listening
        down = f"postgresql://me@127.0.0.1:{closed.getsockname()[1]}/ledger"
        cleanup = cloud.cleanup(settings={"database": {"connection": down}})
        until(lambda: "waiting for it" in cleanup.log())
        assert cleanup.stop(signal.SIGTERM) == 0
        assert cleanup.log().count("cannot use the ledger") == 1
        assert " is ready" not in cleanup.log()
