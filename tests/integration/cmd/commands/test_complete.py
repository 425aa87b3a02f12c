"""Completion, by pressing Tab in a real bash."""

import os
import pty
import select
import subprocess

from tests.integration.cloud import until

COMPLETIONS = {
    "evac": "evacuate",
    "host unf": "host unfence",
    "cancel web --old": "cancel web --older-than",
    "host disable host --rea": "host disable host --reason",
    "--config-file host inst": "--config-file host instance",
    "--config-file=x.conf instance res": "--config-file=x.conf instance resize",
    "list -f j": "list -f json",
    "list --format=y": "list --format=yaml",
    "capacity --by r": "capacity --by rack",
    "booking cr": "booking create",
    "booking list --state deg": "booking list --state degraded",
    "maintenance create fw --st": "maintenance create fw --start",
    "boot --at-end r": "boot --at-end release",
    "quota set --def": "quota set --default",
    "fleet import my": r"fleet import my\ fleet.yaml",
    "boot --file my": r"boot --file my\ fleet.yaml",
    "boot --name my": "boot --name my",
    "show --old": "show --old",
}


def test_bash_completes_commands_options_choices_and_files(empty, tmp_path):
    (tmp_path / "script").write_text(empty("complete").out + "reserver() { :; }\n")
    (tmp_path / "my fleet.yaml").touch()
    ours, terminal = pty.openpty()
    bash = subprocess.Popen(
        ["bash", "--noprofile", "--norc", "-i"],
        stdin=terminal,
        stdout=terminal,
        stderr=terminal,
        cwd=tmp_path,
        env={"PATH": os.environ["PATH"], "HISTFILE": str(tmp_path / "history"), "TERM": "dumb"},
        start_new_session=True,
    )

    def ended():
        while select.select([ours], [], [], 0)[0]:
            os.read(ours, 65536)
        return bash.poll() is not None

    try:
        typed = "".join(f"reserver {each}\t\n" for each in COMPLETIONS)
        os.write(ours, f". ./script\n{typed}exit\n".encode())
        until(ended)
    finally:
        bash.kill()
        os.close(ours)
        os.close(terminal)
    lines = (tmp_path / "history").read_text().splitlines()[1:-1]
    assert [line.removeprefix("reserver ").strip() for line in lines] == [*COMPLETIONS.values()]
