"""The guests' disks. Each is a qcow2 file, either blank or an overlay on an image.

What must follow a guest to another host lies beside its disk, under the same name.
"""

import contextlib
import os
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from reserver.compute.driver import Refusal, cannot_shrink
from reserver.compute.libvirt import files
from reserver.model import validation

GIB = 2**30
SEED, CONSOLE = ".seed", ".log"
DEFINITION = ".xml"  # of an adopted guest, whose disks keep their own names
_ROTATED = (".log.0", ".log.1", ".log.2")  # by virtlogd, the newest first


class Disks:
    def __init__(self, disk_path: Path, image_path: Path, connection: Callable[[], Any]) -> None:
        self._folder = disk_path
        self._images = image_path
        self._connection = connection

    def total_gb(self) -> int:
        self._folder.mkdir(parents=True, exist_ok=True)
        return shutil.disk_usage(self._folder).total // GIB

    def path(self, disk: str, suffix: str = ".qcow2") -> Path:
        if not re.fullmatch(r"\w[\w.-]*", disk, re.ASCII):
            raise Refusal(f"disk {validation.quoted(disk)} is not a plain name", blameless=True)
        return self._folder / f"{disk}{suffix}"

    def create(self, disk: str, image: str | None, size_gb: int | None, seed: bytes) -> None:
        """Create the disk atomically. Its default size is the image's, or 1 GiB with no image."""
        size, backing = (size_gb or 1) * GIB, []
        if image is not None:
            source = self._find(image)
            kind, least = self._inspect_image(source)
            size = size if size_gb else least
            if size < least:
                needs = f"DISK_GB of at least {-(-least // GIB)}"
                raise Refusal(f"image {validation.quoted(image)} needs {needs}", blameless=True)
            # With -u, qemu-img does not open the image, which the agent may be unable to read.
            backing = ["-u", "-b", str(source), "-F", kind]
        # The seed comes first, so that whatever has a disk has its seed.
        self.write(disk, SEED, seed)
        with self._replacing(disk, ".qcow2") as temporary:
            files.qemu_img("create", "-q", "-f", "qcow2", *backing, str(temporary), str(size))

    def write(self, disk: str, suffix: str, content: bytes) -> None:
        with self._replacing(disk, suffix) as temporary:
            temporary.write_bytes(content)

    def check(self, disk: str, size_gb: int | None) -> None:
        """Refuse unless a guest here could take over the disk, which another may be using."""
        path = self.path(disk)
        if not path.exists():
            raise Refusal(f"the two hosts share no storage: {path} is missing here", blameless=True)
        info = self._info(path, "-f", "qcow2")
        if (image := info.backing_file) and not Path(image).is_file():
            raise Refusal(f"the host lacks the disk's image, {image}", blameless=True)
        if size_gb and size_gb * GIB < info.size:
            raise cannot_shrink(-(-info.size // GIB))

    def erase(self, disk: str) -> None:
        for suffix in (".qcow2", ".part", SEED, CONSOLE, *_ROTATED, DEFINITION):
            self.path(disk, suffix).unlink(missing_ok=True)

    @contextlib.contextmanager
    def _replacing(self, disk: str, suffix: str) -> Iterator[Path]:
        """Give a private file that takes the place of this one, whole or not at all."""
        self._folder.mkdir(parents=True, exist_ok=True)
        temporary = self.path(disk, ".part")
        try:
            temporary.touch(mode=0o600)
            yield temporary
            if os.geteuid() == 0:
                # An unprivileged libvirt cannot take a file over from root.
                owner = self._folder.stat()
                os.chown(temporary, owner.st_uid, owner.st_gid)
            _sync(temporary)
            temporary.rename(self.path(disk, suffix))
            _sync(self._folder)
        finally:
            temporary.unlink(missing_ok=True)

    def _find(self, image: str) -> Path:
        name = f"image {validation.quoted(image)}"
        try:
            path = (self._images / image).resolve()
            plain = os.path.isabs(image) or "/" not in image
            if not plain or not path.is_relative_to(self._images.resolve()):
                raise ValueError("outside the image folder")
            if not path.is_file():
                raise Refusal(f"{name} is not in {self._images}", blameless=True)
        except PermissionError:
            raise  # the host's fault
        except (OSError, ValueError, RuntimeError):  # also too long, a NUL, or a loop of links
            raise Refusal(f"{name} is not a file name in {self._images}", blameless=True) from None
        return path

    def _inspect_image(self, image: Path) -> tuple[str, int]:
        """An image's format, and the size in bytes that a guest sees."""
        name = f"image {validation.quoted(image.name)}"
        try:
            info = self._info(image)
        except Refusal as error:
            raise Refusal(f"{name} is unusable: {error}", blameless=True) from None
        if info.format not in ("qcow2", "raw"):
            raise Refusal(f"{name} is {info.format}, not qcow2 or raw", blameless=True)
        # Either would let a guest read a file outside the image folder.
        if info.backing_file or info.has_data_file:
            raise Refusal(f"{name} refers to another file; flatten it first", blameless=True)
        return info.format, info.size

    def _info(self, path: Path, *options: str) -> files.FileInfo:
        # Try first and check afterwards, since libvirt may take the file over at any moment.
        try:
            return files.ask_qemu_img(path, *options)
        except Refusal:
            if os.access(path, os.R_OK):
                raise
        return files.ask_libvirt(self._connection(), path, self._folder)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
