from tests.integration.cmd.conftest import ETC


def test_flavors_are_imported_shown_and_booted(cli):
    assert "Would add 2 flavors" in cli("flavor import --dry-run", ETC / "flavors.yaml").out
    assert cli.json("flavor list") == []
    assert sorted(cli.json("flavor import", ETC / "flavors.yaml")["added"]) == ["a100", "small"]
    assert cli.json("flavor import", ETC / "flavors.yaml")["unchanged"] == 2
    assert "DISK_GB=100 MEMORY_MB=32768 VCPU=8 VGPU=1" in cli("flavor list").out
    rows = [line.split() for line in cli("flavor show a100").out.splitlines()]
    assert ["gpu", "1", "VGPU=1", "CUSTOM_A100"] in rows
    assert cli.json("flavor show small")["request"]["resources"]["VCPU"] == 2
    assert cli.json("boot --flavor a100")["instances"][0]["host"] == "gpu-01"
    assert "huge" in cli.error("flavor show huge", status=1)


def test_a_bad_flavor_file_changes_nothing(cli, tmp_path):
    file = tmp_path / "bad.yaml"
    file.write_text("flavors: [{name: a, resources: {VCPU: 1}}, {name: b, resources: {VCPU: 0}}]")
    assert "bad.yaml: flavors[1].resources.VCPU" in cli.error("flavor import", file)
    assert cli.json("flavor list") == []
