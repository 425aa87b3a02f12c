import contextlib
import importlib
import io
import json
import re
import sys
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from reserver.errors import BadInput
from reserver.importers.files import read_fleet, read_request, read_requests
from reserver.importers.formats import yaml_loader
from reserver.model import limits
from reserver.model.specs.request import parse_request

ETC = Path(__file__).parents[3] / "etc"
FLEET = {"hosts": [{"name": "höst", "rack": "r1", "inventory": {"VCPU": 8}}]}
REQUEST = {"name": "wéb", "resources": {"VCPU": 2}}
LINE = json.dumps(REQUEST, ensure_ascii=False)


@pytest.fixture
def save(tmp_path):
    def save(content):
        path = tmp_path / "input.txt"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


@pytest.fixture(params=["C", "Python"])
def either_parser(request):
    """PyYAML may be installed without its C parser."""
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "Python":
            patch.delattr(yaml, "CBaseLoader", raising=False)
        importlib.reload(yaml_loader)
    yield
    importlib.reload(yaml_loader)


def error_message(read, path):
    with pytest.raises(BadInput) as caught:
        read(path)
    message = str(caught.value)
    assert message.startswith(f"{path}: ")
    assert "\n" not in message
    return message


def test_the_examples_are_valid():
    assert len(read_fleet(ETC / "fleet.yaml")["hosts"]) == 4
    assert parse_request(read_request(ETC / "request.json")).size()["VGPU"] == 2


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize(
    ("read", "text", "expected"),
    [
        (read_fleet, yaml.safe_dump(FLEET, allow_unicode=True), FLEET),
        (read_fleet, json.dumps(FLEET, indent="\t", ensure_ascii=False), FLEET),
        (read_request, "{name: wéb, resources: {VCPU: 2}}", REQUEST),
        (read_requests, f"{LINE}\n\n\ufeff{LINE}", [REQUEST, REQUEST]),
    ],
    ids=["yaml", "json", "inline-yaml", "json-lines"],
)
def test_files_read_the_same_however_they_were_saved(save, read, text, expected, encoding, newline):
    assert read(save(f"\n{text}\n\n \n".replace("\n", newline).encode(encoding))) == expected


def test_a_dash_is_standard_input(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(LINE.encode("utf-16"))))
    assert read_request("-") == REQUEST


@pytest.mark.usefixtures("either_parser")
@pytest.mark.parametrize("text", ["010", "no", "1.10", "2024-01-01", "1e3", "12:30", "0x1F", "1_0"])
def test_names_keep_their_text(save, text):
    fields = "".join(f"    {field}: {text}\n" for field in ("name", "cell", "zone", "rack"))
    (host,) = read_fleet(save(f"hosts:\n  - aggregates: [{text}]\n{fields}"))["hosts"]
    assert host == {"name": text, "cell": text, "zone": text, "rack": text, "aggregates": [text]}
    request = read_request(save(f"key: {text}\nparts:\n  {text}: {{}}\ngroup:\n  name: {text}"))
    assert request == {"key": text, "parts": {text: {}}, "group": {"name": text}}


@pytest.mark.usefixtures("either_parser")
def test_numbers_are_decimal_and_an_alias_is_read_where_it_is_used(save):
    text = "name: &n 010\ncount: *n\nttl: 1.5\nisolate: yes\nzone:\nresources: {VCPU: 1_024}"
    assert read_request(save(text)) == {
        "name": "010",
        "count": 10,
        "ttl": 1.5,
        "isolate": True,
        "zone": None,
        "resources": {"VCPU": 1024},
    }


@pytest.mark.usefixtures("either_parser")
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a: &x 1\nb: &x 2\nc: *x", {"a": 1, "b": 2, "c": 2}),
        ("a: !!str 1\nb: '1'\nc: !!str\nnull: ~", {"a": "1", "b": "1", "c": "", "null": None}),
        ("<<: [{a: 1}, {a: 2, b: 2}]\nb: 3", {"a": 1, "b": 3}),
        ("'<<': {a: 1}", {"<<": {"a": 1}}),
        ("---\n---\na: [1, ~]\n---\n", {"a": ["1", None]}),
        ('\ufeff\ufeff{"a": [1]}', {"a": [1]}),
    ],
    ids=["anchor-reused", "text", "merge-order", "quoted-merge", "empty-documents", "two-marks"],
)
def test_unusual_but_valid_files_are_read(save, text, expected):
    assert read_request(save(text)) == expected


def test_a_template_may_serve_thousands_of_hosts(save):
    children = ", ".join(f"{{name: gpu{n}, inventory: {{VGPU: 1}}}}" for n in range(8))
    text = f"hosts:\n- &t {{name: h, rack: a, children: [{children}]}}\n"
    text += "".join(f"- {{rack: b, <<: *t, name: h{n}}}\n" for n in range(2000))
    hosts = read_fleet(save(text))["hosts"]
    assert hosts[-1] == hosts[0] | {"name": "h1999", "rack": "b"}


@pytest.mark.usefixtures("either_parser")
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "is empty"),
        ("# nothing\n", "is empty"),
        ("name,vcpus\nnode-1,8\n", "expected a YAML or JSON mapping"),
        ("- a\n- b", "got a list"),
        ("count: 1\nname: a\ncount: 2", "line 3: duplicate key 'count'"),
        ('{"name": "a", "count": 1, "count": 2}', "duplicate key 'count' in 'a'"),
        ("name: a\n---\nname: b", "line 3: this is in a second YAML document"),
        ("traits:\n  - !CUSTOM_SLOW\n", "line 2: '!CUSTOM_SLOW' is a YAML tag"),
        ("traits:\n  - ! CUSTOM_SLOW\n", "line 2: '!' is a YAML tag"),
        ("traits: [!CUSTOM_SLOW]", "in quotes"),
        ("traits: [in:CUSTOM_A,CUSTOM_B]", "in quotes"),
        ("name: !!python/name:os.getcwd", "is a YAML tag"),
        ("{ttl: 1,5}", "'5' has no value"),
        (
            "resources:\n\tVCPU: 1",
            "cannot start any token while scanning for the next token at '\\t'",
        ),
        ("name: a\nkey: \x1b", "line 2: holds the character U+001B"),
        (
            "group:\n  name:\xa0a\n  policy: b",
            "no-break space",
        ),
        ("```yaml\nname: a\n```", "at '`'"),
        ('{\n// why\n"ttl": 1}', "line 2, column 1: not valid JSON: Expecting property name"),
        ("? [a]\n: b", "a key must be text"),
        ("<<: 3", "<< takes a mapping"),
        ("a: &a [*a]", "no anchor 'a'"),
        ('{"ttl": 1,5}', "column 11: not valid JSON"),
        ('{"ttl": 1,\n}', "line 2, column 1: not valid JSON: Expecting property name"),
        ('{"ttl": 1 // short\n}', "Expecting ',' delimiter at '/'"),
        ('{"ttl": 1', "at the end of the text"),
        ('{"ttl": NaN}', "NaN is not a number"),
        pytest.param('{"ttl": ' + "9" * 5000 + "}", "too many digits", id="huge"),
        ("key: a\nname: é".encode("cp1252"), "line 2: is not UTF-8"),
        (b"PK\x03\x04\x14\x00\x00\x00", "not a text file"),
    ],
)
def test_a_broken_file_is_refused_with_the_cause(save, content, cause):
    assert cause in error_message(read_request, save(content))


def test_a_file_that_cannot_be_opened_is_bad_input(tmp_path):
    assert "No such file" in error_message(read_fleet, tmp_path / "absent")
    assert "directory" in error_message(read_fleet, tmp_path)


def test_a_fleet_is_checked(save):
    assert "duplicate host 'a'" in error_message(read_fleet, save("hosts: [{name: a}, {name: a}]"))
    assert "VCPU" in error_message(read_fleet, save("hosts: [{name: a, inventory: {VCPU: 0x10}}]"))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"resources": {"VCPU": -1}}', "request.resources.VCPU"),
        ('{"resources": {"VCPU": 1, "VCPU": 2}}', "duplicate key 'VCPU'"),
        ('{"resources": ', "Expecting value at the end of the text"),
        (f"[{LINE}]", "expected JSON Lines"),
        pytest.param('{"name": "' + "x" * limits.REQUEST_BYTES + '"}', "limit", id="long"),
    ],
)
def test_a_bad_request_is_named_by_its_line(save, line, cause):
    message = error_message(read_requests, save(f"{LINE}\n\n{line}\n{LINE}\n"))
    assert ": line 3: " in message
    assert cause in message


def test_a_file_with_no_request_is_refused(save):
    assert "is empty" in error_message(read_requests, save("\n\n"))


def test_only_newlines_end_a_line(save):
    request = REQUEST | {"name": "a\u2028b\x85c"}
    assert read_requests(save(json.dumps(request, ensure_ascii=False))) == [request]


def test_size_is_bounded(save):
    assert "larger than the limit" in error_message(
        read_request, save("#" * (limits.REQUEST_BYTES + 1))
    )


@pytest.mark.parametrize("opening", ['{"a": ', "{a: ", "{a: !!seq "], ids=["json", "yaml", "tag"])
def test_depth_is_bounded(save, opening):
    def nested(depth):
        return save(opening + "[" * (depth - 1) + "]" * (depth - 1) + "}")

    assert "a" in read_request(nested(limits.NESTING))
    assert "levels deep" in error_message(read_request, nested(limits.NESTING + 1))
    # libyaml may meet a bound of its own first, and words it differently.
    assert re.search("levels deep|nesting depth", error_message(read_request, nested(200_000)))


@pytest.mark.parametrize(
    ("levels", "shape", "cause"),
    [
        (12, "[{0}, {0}, {0}, {0}, {0}, {0}, {0}, {0}, {0}]", "aliases expand"),
        (19, "{{<<: [{0}, {0}]}}", "aliases expand"),
        (100, "[{0}]", "levels deep"),
    ],
)
def test_aliases_are_bounded(save, levels, shape, cause):
    lines = [f"a{n}: &a{n} {shape.format(f'*a{n - 1}')}" for n in range(1, levels)]
    text = "\n".join(["a0: &a0 {x: y}", *lines])
    assert cause in error_message(read_fleet, save(text))


PIECES = [*"{}[]:,-?&*!|>'\"#%\\\n\t 0a", ": ", "- ", "<<", "hosts", "name", "---\n", "\\ud800"]


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(PIECES)).map(lambda p: "".join(p).encode()) | st.binary())
def test_any_bytes_give_a_result_or_bad_input(tmp_path_factory, content):
    path = tmp_path_factory.getbasetemp() / "any"
    path.write_bytes(content)
    for read, kind in ((read_fleet, dict), (read_request, dict), (read_requests, list)):
        with contextlib.suppress(BadInput):
            assert isinstance(read(path), kind)
