"""A system-mode libvirtd, in mount and network namespaces that have users and folders of their own.

It runs as root and QEMU runs as another user, so it takes files over as it does on a real host.
"""

import configparser
import contextlib
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import reserver
from tests import services
from tests.integration.compute import libvirt_host

SOURCE = Path(reserver.__file__).parents[1]
QEMU, AGENT, LIBVIRT_GROUP = 64055, 64056, 64057
NETWORK = "guests"
_FILES = {
    "passwd": f"root:x:0:0::/:/bin/sh\nlibvirt-qemu:x:{QEMU}:{QEMU}::/:/bin/false\n"
    f"reserver:x:{AGENT}:{AGENT}::/var/lib/reserver:/bin/false\n",
    "group": f"root:x:0:\nlibvirt-qemu:x:{QEMU}:\nreserver:x:{AGENT}:\n"
    f"libvirt:x:{LIBVIRT_GROUP}:\n",
    "config/libvirt/libvirtd.conf": 'unix_sock_group = "libvirt"\nunix_sock_rw_perms = "0770"\n'
    'auth_unix_rw = "none"\nauth_unix_ro = "none"\n',
    f"config/libvirt/qemu/networks/{NETWORK}.xml": f"<network><name>{NETWORK}</name>"
    "<forward mode='bridge'/><bridge name='br0'/></network>",
    "config/libvirt/qemu.conf": 'user = "libvirt-qemu"\ngroup = "libvirt-qemu"\nmax_core = 0\n'
    'stdio_handler = "file"\ncgroup_controllers = []\nnamespaces = []\nsecurity_driver = "none"\n',
}
# KVM is hidden, because QEMU's user may not use it.
_MOUNTS = """
    mount --no-mtab --bind run /run
    mount --bind passwd /etc/passwd
    mount --bind group /etc/group
    mount --bind config/libvirt /etc/libvirt
    for each in /var/lib /var/log /var/cache /dev/shm; do
        mount -t tmpfs -o mode=755 none $each
    done
    if [ -e /dev/kvm ]; then install -m 600 /dev/null kvm; mount --bind kvm /dev/kvm; fi
    umount --lazy /sys
    mount -t sysfs -o ro none /sys
    mkdir /var/lib/reserver
    mount --bind state /var/lib/reserver
    ip link add br0 type bridge
"""


class SystemHost(libvirt_host.LibvirtHost):
    """The agent's folders are in /var/lib/reserver, which the tests see as `folder`/state."""

    def __init__(self, folder):
        self.folder, self._daemon = folder, None
        self.image_path, self.disk_path = folder / "state/images", folder / "state/disks"
        self.uri = f"qemu+unix:///system?socket={folder}/run/libvirt/libvirt-sock"
        folder.chmod(0o755)
        for each in ("state/images", "run", "config/libvirt/qemu/networks"):
            (folder / each).mkdir(parents=True)
        for name, text in _FILES.items():
            (folder / name).write_text(text)
        os.chown(folder / "state", AGENT, AGENT)
        # The agent's user may be unable to reach Python and Reserver where they are installed.
        self._installed = {}
        for path in (sys.base_prefix, SOURCE, *filter(os.path.isdir, filter(None, sys.path))):
            if path not in self._installed:
                self._installed[path] = folder / f"installed/{len(self._installed)}"
                self._installed[path].mkdir(parents=True)

    def launch(self, libvirtd, **options):
        binds = [
            shlex.join(["mount", "--bind", "-r", *map(str, e)]) for e in self._installed.items()
        ]
        daemon = [*libvirt_host.REAPER, "setpriv", "--pdeathsig=KILL", libvirtd]
        script = "\n".join([_MOUNTS, *binds, f"exec {shlex.join(map(str, daemon))}"])
        options["env"] = {"PATH": options["env"]["PATH"]}
        return subprocess.Popen(["unshare", "--mount", "--net", "sh", "-ec", script], **options)

    def agent_command(self):
        """Runs reserver-compute as the shipped unit does. It keeps the network, for the bus."""
        unit = configparser.ConfigParser(strict=False, interpolation=None)
        unit.read(SOURCE / "etc/systemd/reserver-compute.service")
        service = unit["Service"]
        assert service.getboolean("PrivateTmp")
        assert service.getboolean("NoNewPrivileges")
        base, *libraries = self._installed.values()
        python = base / Path(sys.executable).resolve().relative_to(sys.base_prefix)
        return [
            *(shutil.which("nsenter"), "--mount", "--target", str(self._daemon.pid)),
            # A /tmp that libvirtd does not see.
            *("unshare", "--mount", "sh", "-ec", _PRIVATE_TMP, "-", self.folder),
            *("setpriv", "--no-new-privs", "--reuid", service["User"], "--regid", service["User"]),
            *("--groups", service["SupplementaryGroups"].replace(" ", ",")),
            *("env", "-i", "PATH=/usr/bin", service["Environment"]),
            f"LD_LIBRARY_PATH={base}/lib",
            f"PYTHONPATH={os.pathsep.join(map(str, libraries))}",
            *(python, "-c", "from reserver.cmd.daemons import compute; compute()"),
        ]


# Of the old /tmp it keeps only the host's folder, which stands in for /etc and /opt.
_PRIVATE_TMP = """
    new=$(mktemp -d -p /dev/shm)
    chmod 1777 $new
    mkdir $new/${1#/tmp/}
    mount --rbind $1 $new/${1#/tmp/}
    mount --rbind $new /tmp
    shift
    exec "$@"
"""


@contextlib.contextmanager
def running():
    if subprocess.run(["unshare", "--mount", "--net", "true"], capture_output=True).returncode:
        services.missing("needs root, for namespaces")
    with libvirt_host.running(SystemHost) as host:
        with host.connect() as connection:
            connection.networkLookupByName(NETWORK).create()
        yield host
