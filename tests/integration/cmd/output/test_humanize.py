import datetime

import pytest

from reserver.cmd.output import humanize


@pytest.mark.parametrize(
    ("ahead", "said"), [(-185, "3m ago"), (-7300, "2h ago"), (330, "in 5m"), (300_000, "in 3d")]
)
def test_times_are_relative_to_now(ahead, said):
    then = datetime.datetime.now(datetime.UTC) + datetime.timedelta(seconds=ahead)
    assert humanize.relative_time(f"{then:%Y-%m-%dT%H:%M:%S}.000Z") == said
