"""The architecture page is true of the code."""

import re
import sys
from pathlib import Path

from tests.world import flat, vcpu

ROOT = Path(__file__).parents[3]
PAGE = (ROOT / "doc/develop/architecture.rst").read_text()


def test_every_path_that_it_names_exists():
    paths = re.findall(r"``((?:reserver|flows|tests)/[\w/.]+)``", PAGE)
    assert len(paths) > 40
    assert [each for each in paths if not (ROOT / each).exists()] == []


def test_a_boot_runs_code_in_every_file_of_its_main_path(make_world):
    main_path = re.findall(r"^#\. ``(\S+)``:", PAGE, re.MULTILINE)
    world, met = make_world(flat(1)), set()
    world.run()
    world.workers[0].runner.stopping.set()  # no sweep, so that only the boot runs
    world.run()

    def note(frame, event, _):
        if event == "call":
            met.add(frame.f_code.co_filename.removeprefix(f"{ROOT}/"))

    sys.setprofile(note)
    try:
        world.client.boot(vcpu())
    finally:
        sys.setprofile(None)
    assert len(main_path) == 12
    assert set(main_path) <= met
