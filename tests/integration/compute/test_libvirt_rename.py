"""A real QEMU guest whose host is renamed."""

import configparser
import contextlib

from tests.integration.cloud import QUICK, running


def test_a_guest_runs_on_while_its_machine_is_refused_a_second_name_and_is_renamed(
    libvirt_host, tmp_path
):
    def process():
        with libvirt_host.connect() as connection:
            (domain,) = connection.listAllDomains()
            return domain.name(), domain.ID(), domain.state()[0]

    def named(name):
        return contextlib.closing(cloud.client({"DEFAULT": {"host": name}}))

    parser = configparser.ConfigParser()
    parser.read_string(libvirt_host.config())
    settings = QUICK | {"compute": dict(parser["compute"]), "reservation": {}}
    request = {"resources": {"VCPU": 1, "MEMORY_MB": 64}, "name": "vm"}
    with running(tmp_path, settings, database="sqlite", bus=False) as cloud:
        with named("old") as client:
            assert client.boot(request).state == "committed"
        before = process()
        with named("new") as client:
            assert [each.name for each in client.host_list()] == ["old"]
            client.host_rename("old", "new")
            assert client.host_show("new").status == "up"
            assert (process(), client.audit().findings) == (before, ())

            # The stored definition has the new name too.
            with libvirt_host.connect() as connection:
                domain = connection.lookupByName(before[0])
                domain.destroy()
                assert '"host": "new"' in domain.XMLDesc()
                assert '"old' not in domain.XMLDesc()
            client.instance_release("vm")
            assert (libvirt_host.states(), client.audit().findings) == ({}, ())
