import io
import sys

import msgspec
import pytest
from rich.cells import cell_len

from reserver.client import Client
from reserver.cmd.output import dashboard
from reserver.cmd.output.terminal import TextOutput
from reserver.model.messages.results import Cell
from tests.integration.cmd.conftest import ESCAPED, HOSTILE


@pytest.mark.parametrize(("columns", "lines"), [(80, 23), (160, 49), (80, 18)])
def test_a_large_fleet_fits_and_its_worst_cells_are_shown(cli, stuck, monkeypatch, columns, lines):
    with Client.from_config() as client:
        now = client.overview()
    capacity = {"VCPU": 10**6} | {f"CUSTOM_CLASS_{n}": 100 for n in range(12)}
    cells = [Cell(f"cell{n}", {"up": 900}, {"CUSTOM_CLASS_9": 99}, capacity) for n in range(70)]
    cells.append(Cell("sick", {"silent": 900}, {}, capacity))
    now = msgspec.structs.replace(
        now,
        cells=cells,
        stuck=300,
        oldest_stuck=[msgspec.structs.replace(now.oldest_stuck[0], key=HOSTILE)] * 50,
        silent_hosts=[f"host-{n}" for n in range(50)],
    )
    for name, value in {"COLUMNS": str(columns), "NO_COLOR": "1", "TERM": "xterm"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    out = TextOutput(sys.stdout)
    dashboard.draw(out, now, lines)
    text = out.text()
    assert lines - 3 <= len(out) <= lines
    assert max(map(cell_len, text.splitlines())) <= columns
    assert "reserver list --stuck" in text
    if lines > 20:
        for wanted in ("sick", "CUSTOM_CLASS_9", "99%", "not shown", "reserver retry", ESCAPED):
            assert wanted in text
    whole = TextOutput(io.StringIO())
    dashboard.draw(whole, now)
    assert "not shown" not in whole.text()
