"""Runs every command in the manual. Each page starts with a fresh ledger."""

import configparser
import datetime
import re
import shutil
import string
import textwrap

import pytest

from reserver.cmd import app, cli, command, daemons
from reserver.daemon import status as probes
from tests import services
from tests.integration.cloud import QUICK, Cloud, until
from tests.integration.docs import manual

# These commands are parsed but not run, each for the reason given.
ONLY_PARSED = {
    "reserver demo": "test_demo.py runs it",
    "reserver fleet import https://cloud.example:8778 --dry-run": "it needs a Placement service",
    "reserver fleet import https://cloud.example:8778 --dry-run --save placement.json": (
        "it needs a Placement service"
    ),
    **dict.fromkeys(
        [
            "reserver fleet import https://cloud.example:8778 --external --dry-run",
            "reserver fleet import https://cloud.example:8778 --external",
            "reserver fleet export --to-placement https://new.cloud.example:8778",
        ],
        "tests/integration/placement/test_switch.py runs it on a Placement service",
    ),
}

TIME_PAGE_BEGINS = datetime.datetime(2031, 1, 3, 9, tzinfo=datetime.UTC)


class Parsed(BaseException):
    """Stops a command once its arguments have been accepted."""


@pytest.fixture(autouse=True)
def in_a_clone(tmp_path, monkeypatch):
    shutil.copytree(manual.ROOT / "etc", tmp_path / "clone/etc")
    monkeypatch.chdir(tmp_path / "clone")


def parse(words):
    def stop(*_):
        raise Parsed

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(command.Command, "run", stop)
        patch.setattr(daemons, "_settings", stop)
        patch.setattr("sys.argv", words)
        _, _, daemon = words[0].partition("-")
        with pytest.raises(Parsed):
            (getattr(daemons, daemon) if daemon else cli.main)()


class Shell:
    def __init__(self, capsys, *options):
        self.capsys, self.options = capsys, options
        self.variables, self.printed = {}, ""

    def run(self, each):
        cannot_run = each.words[0] != "reserver" or each.chained or "://" in each.line
        assert not cannot_run, f"add it to ONLY_PARSED: {each.line}"
        arguments = [string.Template(w).safe_substitute(self.variables) for w in each.words[1:]]
        if "ID..." in arguments:
            arguments[-1:] = re.search(f"reserver {arguments[0]} (.*)", self.printed)[1].split()
        with pytest.MonkeyPatch.context() as patch:
            for name, value in each.environment.items():
                patch.setenv(name, value)
            status = cli.main([*self.options, *arguments])
        out, err = self.capsys.readouterr()
        self.printed = out + err
        assert status == each.status, f"{each.line}\n{self.printed}"
        if each.variable:
            self.variables[each.variable] = out.strip()
        if each.file:
            with open(each.file, "w") as file:
                file.write(out)
        return out


@pytest.mark.parametrize("page", [p for p in manual.PAGES if manual.commands(p)])
def test_the_commands_work(page, capsys, request):
    if page == "deployment":
        return deploy(manual.commands(page), capsys, request.getfixturevalue("cloud"))
    shell = Shell(capsys)
    if not any(each.words[1:3] == ["fleet", "import"] for each in manual.commands(page)):
        assert cli.main(["fleet", "import", "etc/fleet.yaml"]) == 0  # the README's first step
        capsys.readouterr()
    began = datetime.datetime.now(datetime.UTC)
    for each in manual.commands(page):
        if each.line in ONLY_PARSED:
            parse(each.words)
            continue
        out = shell.run(each)
        if page == "explain" and each.output:  # only this output has no ids or times
            assert out.split() == each.output.split()
        if page == "time" and each.output.strip():
            shown = in_hours(each.output, TIME_PAGE_BEGINS).split("...")
            assert re.fullmatch(".*".join(map(re.escape, shown)), in_hours(out, began)), out


def in_hours(text, began):
    """Put the text on one line, with each time as the whole hours since the page began."""

    def hours(match):
        at = datetime.datetime.fromisoformat(f"{match[1]}Z")
        return f"+{round((at - began) / datetime.timedelta(hours=1))}h"

    return re.sub(r"(\d{4}-\d\d-\d\d[T ][\d:.]+)(?:Z| UTC)", hours, " ".join(text.split()))


@pytest.fixture
def cloud(tmp_path, monkeypatch):
    """Use the deployment page's settings, with the test's own database and virtual host."""
    for name in ("_PING_SECONDS", "_READ_SECONDS", "_ALL_SECONDS"):
        monkeypatch.setattr(probes, name, 60)  # so that a slow machine does not fail the page
    text = re.search(r":: ini\n((?:\n| .*\n)+)", manual.PAGES["deployment"].read_text())[1]
    (page := configparser.ConfigParser(default_section="")).read_string(textwrap.dedent(text))
    with services.database("postgresql", tmp_path) as url, services.virtual_hosts() as (bus,):
        ours = {"transport_url": bus, "state_path": tmp_path / "state", "connection": url}
        settings = {name: {key: ours[key] for key in page[name]} for name in page.sections()}
        cloud = Cloud(tmp_path, None, None, settings, QUICK)
        yield cloud
        cloud.close()


def deploy(commands, capsys, cloud):
    shell, running = Shell(capsys, "--config-file", str(cloud.config())), []
    for number, each in enumerate(commands):
        if "--once" in each.words:
            assert cloud.start(str(number), *each.words).wait() == 0
        elif each.words[0] != "reserver":
            running.append(cloud.start(str(number), *each.words))
        else:
            cloud.ready(*running)
            if each.words[1] == "status":  # a daemon's first heartbeat follows its "is ready"
                client = cloud.client()
                until(lambda client=client: len(client.overview().daemons) == 2)
            shell.run(each)
    assert [guest["state"] for guest in cloud.guests()] == ["running"]
    # Stop the agent first, or it would wait for a stopped worker to answer its report.
    assert [each.stop() for each in reversed(running)] == [0, 0, 0]


def test_no_command_is_overlooked_and_no_exception_is_stale():
    found = {each.line for page in manual.PAGES for each in manual.commands(page)}
    assert ONLY_PARSED.keys() - found == set()
    verbs = "|".join(app.COMMANDS)
    for page, path in manual.PAGES.items():
        lines = re.findall(rf"^ +(?:\$ )?reserver(?:-[a-z]+| ({verbs}))\b", path.read_text(), re.M)
        if not page.endswith("-figures"):  # their tables have rows that start with a command
            assert len(lines) <= len(manual.commands(page)), page


def test_the_commands_in_prose_exist_and_take_their_flags(capsys):
    wrong = []
    for page in manual.PAGES:
        for words in manual.mentions(page):
            name = " ".join(words[:2] if " ".join(words[:2]) in app.COMMANDS else words[:1])
            if re.match("[a-z]", name):
                status, usage = cli.main([*name.split(), "--help"]), capsys.readouterr().out
                flags = {each for each in words if each.startswith("--")}
                bad_verb = name not in app.COMMANDS and words[1:] and words[1].islower()
                if status or bad_verb or flags - set(re.findall(r"--[\w-]+", usage)):
                    wrong.append((page, " ".join(words)))
    assert wrong == []
