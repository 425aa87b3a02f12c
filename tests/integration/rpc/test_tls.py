"""The manual's TLS settings, on a broker of the test's own that asks for client certificates."""

import contextlib
import subprocess
import tempfile
from pathlib import Path

import pytest

from reserver.errors import BadInput, Unavailable
from tests import servers
from tests.integration.cloud import QUICK, Cloud, hosts

RABBIT = "oslo_messaging_rabbit"


def certificate(folder, name, signer=None):
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", f"/CN={name}"]
    command += ["-keyout", f"{name}.key", "-out", f"{name}.pem"]
    if signer:
        command += ["-CA", f"{signer}.pem", "-CAkey", f"{signer}.key"]
        command += ["-addext", "subjectAltName=DNS:localhost"]
        command += ["-addext", "basicConstraints=CA:FALSE"]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    (folder / f"{name}.key").chmod(0o644)  # the broker has an account of its own


@pytest.fixture(scope="module")
def cloud():
    with contextlib.ExitStack() as stack:
        folder, port = Path(stack.enter_context(tempfile.TemporaryDirectory())), servers.free_port()
        folder.chmod(0o711)
        for name, signer in [("ca", None), ("other", None), ("server", "ca"), ("client", "ca")]:
            certificate(folder, name, signer)
        settings = (
            f"listeners.ssl.local = 127.0.0.1:{port}\n"
            f"ssl_options.cacertfile = {folder}/ca.pem\n"
            f"ssl_options.certfile = {folder}/server.pem\n"
            f"ssl_options.keyfile = {folder}/server.key\n"
            "ssl_options.verify = verify_peer\n"
            "ssl_options.fail_if_no_peer_cert = true\n"
        )
        broker = servers.RabbitMQ(folder / "broker", settings)
        stack.callback(broker.close)
        broker.start()
        tls = {"ssl": True, "ssl_ca_file": folder / "ca.pem"}
        tls |= {"ssl_cert_file": folder / "client.pem", "ssl_key_file": folder / "client.key"}
        url = f"rabbit://guest:guest@localhost:{port}/"
        cloud = Cloud(folder, f"sqlite:///{folder}/ledger.sqlite", url, QUICK, {RABBIT: tls})
        stack.callback(cloud.close)
        cloud.ready(cloud.worker(), cloud.compute("agent", hosts("h")))
        yield cloud


def test_a_boot_goes_over_tls(cloud):
    assert cloud.client().boot({"resources": {"VCPU": 1}}).instances[0].state == "running"


@pytest.mark.parametrize(
    ("option", "file", "error", "words"),
    [
        ("ssl_ca_file", "other.pem", Unavailable, "CERTIFICATE_VERIFY_FAILED"),
        ("ssl_ca_file", "absent.pem", BadInput, "ssl_ca_file: cannot read .*absent.pem"),
        ("ssl_key_file", "absent.key", BadInput, "ssl_key_file: cannot read"),
        ("ssl", None, Unavailable, f"check \\[{RABBIT}\\] ssl"),
    ],
)
def test_a_wrong_setting_is_named(cloud, option, file, error, words):
    client = cloud.client({RABBIT: {option: file and cloud.folder / file}})
    with pytest.raises(error, match=words):
        client.boot({"resources": {"VCPU": 1}})
