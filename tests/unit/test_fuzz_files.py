"""Whatever a file holds, its reader gives a result or one line of BadInput."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reserver import conf
from reserver.errors import BadInput
from reserver.importers import detect, files
from reserver.importers.sources import capabilities
from tests.unit.test_fuzz import GOOD, REQUESTS, fuzz

ETC = Path(__file__).parents[2] / "etc"
XML = b"""<capabilities><host><cpu><arch>x86_64</arch><feature name='aes'/></cpu><topology><cells>
<cell id='0'><memory unit='KiB'>8388608</memory><pages size='4'>9</pages>
<pages size='2048'>2</pages>
<cpus><cpu id='0'/></cpus></cell></cells></topology></host></capabilities>"""
SETTINGS = b"[DEFAULT]\nstate_path = /x\nhost = h\n[reservation]\nttl = 5\n[scheduler]\n"
SETTINGS += b"weighers = a:1\nfilters = a,b\n[cell_a]\ntransport_url = fake://\n"
READERS = {
    "fleet": (files.read_fleet, (ETC / "fleet.yaml").read_bytes()),
    "fleet as JSON": (files.read_fleet, json.dumps(GOOD["fleet"][0]).encode()),
    "flavors": (detect.read_flavors, (ETC / "flavors.yaml").read_bytes()),
    "request": (files.read_request, (ETC / "request.json").read_bytes()),
    "requests": (files.read_requests, "\n".join(map(json.dumps, REQUESTS)).encode()),
    "capabilities": (lambda path: capabilities.host("h", path.read_text("latin-1")), XML),
    "settings": (conf.load, SETTINGS),
}
PIECES = [bytes([each]) for each in b"{}[]:,-?&*!|<>'\"#%$~=\\\n\t 0\0\xff"]
PIECES += [b"\\ud800", b"\\u0000", b"\\UFFFFFFFF", b"NaN", b"1e999", b"9" * 5000, b"[" * 5000]
PIECES += [b"<<: ", b"&a ", b"*a", b"!%ff ", b"\n---\n", b"\xef\xbb\xbf", b"\xc2\x85", b"null"]


@pytest.mark.parametrize("kind", READERS)
@fuzz(10)
@given(random=st.randoms(use_true_random=True), noise=st.binary())
def test_a_reader_takes_any_bytes(tmp_path, kind, random, noise):
    (read, good), path = READERS[kind], tmp_path / "file"
    path.write_bytes(good)
    assert read(path)
    contents = [noise]
    for _ in range(30):
        at, piece = random.randrange(len(good)), random.choice([*PIECES, noise])
        contents.append(good[:at] + piece + good[at + random.choice([0, 1, 4, len(good)]) :])
    messages = []
    for content in contents:
        path.write_bytes(content)
        try:
            read(path)
        except BadInput as error:
            messages.append(str(error))
    assert [each for each in messages if "\n" in each] == []
