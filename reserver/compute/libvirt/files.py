"""What a disk, an image or a log holds, even once libvirt has taken it from the agent's user.

A system-mode libvirtd gives a disk to QEMU's user while its guest runs, and an image for good.
"""

import contextlib
import json
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from reserver.compute.driver import Refusal

_QEMU_IMG_SECONDS = 60
# In a qcow2 header: the version, and the last byte of the incompatible features of version 3.
_VERSION, _FEATURES, _DATA_FILE_BIT = slice(4, 8), 79, 0b100


class FileInfo(NamedTuple):
    format: str
    size: int  # in bytes, as a guest sees it
    backing_file: str | None
    has_data_file: bool


def ask_qemu_img(path: Path, *options: str) -> FileInfo:
    info = json.loads(qemu_img("info", "--force-share", "--output=json", *options, str(path)))
    return FileInfo(
        info["format"],
        info["virtual-size"],
        info.get("full-backing-filename", info.get("backing-filename")),
        "data-file" in info.get("format-specific", {}).get("data", {}),
    )


def ask_libvirt(connection: Any, path: Path, scratch: Path) -> FileInfo:
    with _as_volume(connection, path, scratch) as volume:
        found = ElementTree.fromstring(volume.XMLDesc())
        kind = next(each.attrib["type"] for each in found.iterfind("target/format"))
        return FileInfo(
            "raw" if kind == "iso" else kind,
            int(found.findtext("capacity", "")),
            found.findtext("backingStore/path"),
            kind == "qcow2" and _has_data_file(connection, volume),
        )


def read_end(connection: Any, path: Path, most: int, scratch: Path) -> bytes:
    """The last bytes of a file, or none if it is missing."""
    if not (size := path.stat().st_size if path.exists() else 0) or not most:
        return b""
    start = max(0, size - most)
    try:
        with path.open("rb") as file:
            file.seek(start)
            return file.read(most)
    except PermissionError:
        with _as_volume(connection, path, scratch) as volume:
            return _download(connection, volume, start, size - start)


@contextlib.contextmanager
def _as_volume(connection: Any, path: Path, scratch: Path) -> Iterator[Any]:
    """libvirt reads only the files of a storage pool, so make a temporary one in `scratch`.

    It holds just a link to the file. A pool on the file's own folder would read every file there,
    and would clash with any pool that the operator has on that folder.
    """
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory("", ".reserver-", scratch)))
        (folder / "file").symlink_to(path.absolute())
        definition = Element("pool", type="dir")
        SubElement(definition, "name").text = folder.name.removeprefix(".")
        SubElement(SubElement(definition, "target"), "path").text = str(folder.absolute())
        pool = connection.storagePoolCreateXML(ElementTree.tostring(definition, encoding="unicode"))
        stack.callback(pool.destroy)
        yield pool.storageVolLookupByName("file")


def _download(connection: Any, volume: Any, start: int, length: int) -> bytes:
    stream, chunks = connection.newStream(), []
    volume.download(stream, start, length)
    stream.recvAll(lambda _stream, chunk, _: chunks.append(chunk), None)
    stream.finish()
    return b"".join(chunks)


def _has_data_file(connection: Any, volume: Any) -> bool:
    """libvirt's description of a volume leaves this out, so read it from the header."""
    header = _download(connection, volume, 0, _FEATURES + 1).ljust(_FEATURES + 1, b"\0")
    return int.from_bytes(header[_VERSION]) >= 3 and bool(header[_FEATURES] & _DATA_FILE_BIT)


def qemu_img(*arguments: str) -> str:
    try:
        done = subprocess.run(
            ["qemu-img", *arguments],
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_QEMU_IMG_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise TimeoutError(f"qemu-img took over {_QEMU_IMG_SECONDS} s") from None
    if done.returncode:
        raise Refusal(done.stderr.strip() or f"qemu-img ended with status {done.returncode}")
    return done.stdout
