"""The real reserver-placement, and reserver.wsgi under another server."""

import contextlib
import http.client
import json
import os
import re
import signal
import socket
import subprocess
import sys
import uuid
from concurrent import futures

import psutil
import pytest
import urllib3
from prometheus_client.parser import text_string_to_metric_families

from reserver import conf
from reserver.errors import BadInput
from reserver.placement.server.daemon import Daemon
from tests import services
from tests.integration.cloud import PROGRAMS, until
from tests.placement import ours
from tests.placement.server import HEADERS

HTTP = urllib3.PoolManager()
POST = b"POST /resource_providers HTTP/1.1\r\nHost: h\r\nContent-Type: application/json\r\n"
AS_ADMIN = POST + b"X-Auth-Token: admin\r\n"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """One process with one turn, so that anything that holds it up shows."""
    settings = {"placement_api": {"threads": 1, "client_timeout": 600}}
    with ours.serving(tmp_path_factory.mktemp("placement"), settings=settings) as running:
        yield running


def send(server, data):
    client = socket.create_connection(("127.0.0.1", server.port), timeout=30)
    client.sendall(data)
    return client


def answer(client):
    response = http.client.HTTPResponse(client)
    response.begin()
    response.text = response.read().decode()
    return response


def test_an_oversized_body_is_refused_before_it_is_sent(server):
    with send(server, AS_ADMIN + b"Content-Length: 5000000000\r\n\r\n") as client:
        response = answer(client)
    assert json.loads(response.text)["errors"][0]["status"] == response.status == 413
    assert response.headers["Connection"] == "close"


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize(("token", "status"), [({"X-Auth-Token": "admin"}, 413), ({}, 401)])
def test_a_client_that_sends_a_large_body_whole_gets_its_refusal(server, chunked, token, status):
    pieces = [b" " * 2**16] * 200
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port)) as client:
        client.request("POST", "/reshaper", pieces if chunked else b"".join(pieces), token)
        assert client.getresponse().status == status


def test_a_chunked_body_is_taken(server):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port)) as client:
        client.request("POST", "/resource_providers", [b'{"name": ', b'"chunked"}'], HEADERS)
        assert json.load(client.getresponse())["name"] == "chunked"


@pytest.mark.parametrize(
    "rest",
    [b'Content-Length: 99\r\n\r\n{"name": "cut"}', b"Transfer-Encoding: chunked\r\n\r\nz\r\n"],
)
def test_a_broken_body_changes_nothing(server, rest):
    with send(server, AS_ADMIN + rest) as client:
        client.shutdown(socket.SHUT_WR)
        assert "The body is incomplete" in answer(client).text
    assert b"cut" not in server.call("GET", "/resource_providers").data


def test_slow_and_idle_clients_hold_up_nobody(server):
    closing = b"GET / HTTP/1.1\r\nHost: h\r\nConnection: close\r\n\r\n"  # and then it stays open
    stalled = b"", POST, AS_ADMIN + b"Content-Length: 9\r\n\r\n{", closing
    with contextlib.ExitStack() as stack:
        for data in stalled * 30:
            stack.enter_context(send(server, data))
        # One after the other, they would take minutes.
        done = HTTP.request(
            "GET", f"{server.url}/resource_providers", headers=HEADERS, timeout=20, retries=False
        )
        assert done.status == 200


def test_idle_connections_are_kept_without_a_thread_each(server):
    call, (child,) = b"GET / HTTP/1.1\r\nHost: h\r\n\r\n", server.children()
    with contextlib.ExitStack() as stack:
        clients = []
        for _ in range(400):
            clients.append(stack.enter_context(send(server, call)))
            assert answer(clients[-1]).headers["Connection"] == "keep-alive"
        assert child.num_threads() < 200
        clients[0].sendall(call)
        assert answer(clients[0]).status == 200
    assert child.rlimit(psutil.RLIMIT_NOFILE)[0] >= min(
        32768, child.rlimit(psutil.RLIMIT_NOFILE)[1]
    )


def test_the_log_has_both_request_ids_and_no_token(server):
    given = f"req-{uuid.uuid4()}"
    done = server.call("GET", "/traits", headers={"X-OpenStack-Request-ID": given})
    with send(server, POST + b"X-Auth-Token hush\r\n\r\n") as client:
        assert answer(client).status == 400
    log = server.process.log()
    assert re.search(f'{given} {done.headers["x-openstack-request-id"]} .*"GET /traits"', log)
    assert "Invalid request from ip=127.0.0.1" in log
    assert "hush" not in log


def test_a_port_in_use_gives_one_line(server):
    environment = os.environ | {"OS_PLACEMENT_API__BIND": f"127.0.0.1:{server.port}"}
    command = [PROGRAMS / "reserver-placement", "--config-file", server.config]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 2
    assert line.endswith(
        f"cannot listen on '127.0.0.1', port {server.port}: Address already in use"
    )


@pytest.mark.parametrize("bind", ["", "8778", "127.0.0.1", "127.0.0.1:70000", "::1:8778"])
def test_a_bad_address_is_refused(bind):
    with pytest.raises(BadInput, match=r"\[placement_api\] bind: expected an address and a port"):
        Daemon(conf.defaults(placement_api_bind=bind))


def test_without_the_extra_one_line_says_so(server):
    script = "import sys; sys.modules['gunicorn'] = None; "
    script += "from reserver.cmd.daemons import placement; placement()"
    command = [sys.executable, "-c", script, "--config-file", server.config]
    done = subprocess.run(command, capture_output=True, text=True)
    (line,) = done.stderr.splitlines()
    assert (done.returncode, "with its `placement` extra" in line) == (2, True)


def scrape(server):
    port = re.search(r"metrics are on \S+ port (\d+)", server.process.log())[1]
    text = HTTP.request("GET", f"http://127.0.0.1:{port}/metrics").data.decode()
    samples = (each for family in text_string_to_metric_families(text) for each in family.samples)
    return {(s.name, *(value for _, value in sorted(s.labels.items()))): s.value for s in samples}


def claim(server):
    provider = str(uuid.uuid4())
    server.call("POST", "/resource_providers", {"name": provider, "uuid": provider})
    inventory = {"resource_provider_generation": 0, "inventories": {"VCPU": {"total": 4}}}
    server.call("PUT", f"/resource_providers/{provider}/inventories", inventory)
    body = {"allocations": {provider: {"resources": {"VCPU": 1}}}, "consumer_generation": None}
    body |= {"project_id": "p", "user_id": "u", "consumer_type": "INSTANCE"}
    assert server.call("PUT", f"/allocations/{uuid.uuid4()}", body).status == 204


def test_the_life_of_a_daemon_with_two_processes(tmp_path, monkeypatch):
    for name in "TMPDIR", "XDG_RUNTIME_DIR", "HOME":
        monkeypatch.setenv(name, str(tmp_path))
    settings = {"placement_api": {"workers": 2, "client_timeout": 1}, "metrics": {"port": 0}}
    with (
        services.database("postgresql", tmp_path) as url,
        ours.serving(tmp_path, url, settings) as server,
    ):
        # Each process reads the hosts before it has had a call.
        own = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()"
        with services.engine(url).connect() as db:
            until(lambda: db.exec_driver_sql(f"{own} AND query = 'COMMIT'").scalar() == 2)

        # The metrics keep what a process counted when another has taken its place.
        first = until(lambda: len(server.children()) == 2 and server.children())
        claim(server)
        for child in first:
            child.kill()
        until(lambda: len(set(server.children()) - set(first)) == 2)
        claim(server)
        server.call("BREW", "/nowhere", headers={"X-Auth-Token": None})
        found, route = scrape(server), "/allocations/{consumer}"
        assert found["reserver_placement_calls_total", "PUT", route, "204"] == 2
        assert found["reserver_placement_calls_total", "other", "", "401"] == 1
        assert found["reserver_placement_call_duration_seconds_count", "PUT", route] == 2
        assert found["reserver_reservations_ended_total", "", "allocation", "committed"] == 2
        assert found["reserver_placement_ledger_up",] == 1
        assert server.call("GET", "/metrics").status == 404

        # The master has nothing that a fork would share, and no control socket.
        master = psutil.Process(server.process.pid)
        assert {each.status for each in master.net_connections()} == {psutil.CONN_LISTEN}
        assert [each.laddr for each in master.net_connections("unix")] == []

        with send(server, POST) as silent:
            assert silent.recv(1) == b""

        # Killing the master ends a process even while it has a connection to keep open.
        children = server.children()
        server.process.stop(signal.SIGKILL)
        until(lambda: not any(map(ours.runs, children)), 10)
        assert list(tmp_path.glob("reserver-metrics-*")) == []

        server.settings = {"metrics": {"port": 0}}
        server.start()
        idle = send(server, b"GET / HTTP/1.1\r\nHost: h\r\n\r\n")
        busy = send(server, AS_ADMIN + b"Expect: 100-continue\r\nContent-Length: 13\r\n\r\n")
        with idle, busy, futures.ThreadPoolExecutor() as pool:
            assert answer(idle).status == 200
            assert b"100 Continue" in busy.recv(100)
            stopped = pool.submit(server.stop)
            assert idle.recv(1) == b""
            busy.sendall(b'{"name": "a"}')
            assert answer(busy).status == 201
            busy.close()
            assert stopped.result() == 0
        assert "ERROR" not in server.process.log()
        assert list(tmp_path.glob("reserver-metrics-*")) == []


def test_another_wsgi_server_runs_the_application(tmp_path):
    ours.write_config(tmp_path / "a.conf", {"placement_api": {"max_request_body_size": 5}})
    ours.write_config(tmp_path / "b.conf", {"placement_api": {"auth_strategy": "noauth2"}})
    script = """if True:
        import sys, wsgiref.simple_server
        from reserver.wsgi import application
        server = wsgiref.simple_server.make_server("127.0.0.1", 0, application)
        print(server.server_port, flush=True)
        server.serve_forever()"""
    files = {"OS_RESERVER_CONFIG_DIR": str(tmp_path), "OS_RESERVER_CONFIG_FILES": "a.conf;b.conf"}
    command = [sys.executable, "-c", script, "--config-file", "the-servers-own", "--other"]
    with subprocess.Popen(command, env=os.environ | files, stdout=subprocess.PIPE) as process:
        try:
            url = f"http://127.0.0.1:{int(process.stdout.readline())}/resource_providers"
            assert HTTP.request("GET", url, headers=HEADERS).status == 200
            assert HTTP.request("POST", url, headers=HEADERS, body=b"123456").status == 413
        finally:
            process.kill()
