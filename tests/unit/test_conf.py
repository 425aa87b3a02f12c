import pytest

from reserver import conf
from reserver.errors import BadInput


def load(tmp_path, text):
    (tmp_path / "reserver.conf").write_text(text)
    return conf.load(tmp_path / "reserver.conf")


def test_variables_win_over_files_and_cells_ignore_case(tmp_path, monkeypatch):
    monkeypatch.setenv("OS_RESERVATION__TTL", "7")
    monkeypatch.setenv("OS_CELL_WEST__TRANSPORT_URL", "rabbit://west")
    settings = load(tmp_path, "[reservation]\nttl = 9\n[cell_East]\ntransport_url = rabbit://east")
    assert settings.ttl == 7
    buses = [settings.bus_of(cell) for cell in ("EAST", "west", "north")]
    assert buses == ["rabbit://east", "rabbit://west", None]


def test_a_misspelt_option_is_refused_and_another_programs_is_not(tmp_path):
    with pytest.raises(BadInput, match="did you mean filters"):
        load(tmp_path, "[scheduler]\nfilter = mine")
    assert load(tmp_path, "[scheduler]\nworkers = 4").filters == []


def test_a_value_out_of_range_is_refused_in_plain_words(tmp_path):
    with pytest.raises(
        BadInput, match=r"^\[moves\] per_host: Should be greater than or equal to 1$"
    ):
        load(tmp_path, "[moves]\nper_host = 0")


@pytest.mark.parametrize(
    "text",
    [
        "[database]\nconnection postgresql//u hunter2@h",
        "[database]\nconnection = postgresql://u:$hunter2@h",
    ],
)
def test_an_error_never_quotes_a_password(tmp_path, text):
    with pytest.raises(BadInput) as raised:
        load(tmp_path, text)
    assert "hunter2" not in str(raised.value)


def test_the_url_in_the_section_that_placement_uses_does_not_give_a_sqlite_ledger(tmp_path):
    theirs = "[placement_database]\nconnection = postgresql://h/placement\n"
    with pytest.raises(BadInput, match=r"belongs in \[database\] connection"):
        load(tmp_path, theirs)
    ours = "postgresql://h/reserver"
    assert load(tmp_path, f"{theirs}[database]\nconnection = {ours}").ledger_url == ours
