"""Choosing, logging and the store, across processes."""

import os
import subprocess

import pytest

pytestmark = pytest.mark.usefixtures("one_thread")

LAYER = "forward x=2x8x12x12 w=8x8x3x3 pad=1"
CPU = ("--device", "cpu")


def statistics(faltung, *flags):
    return faltung.json("tune", LAYER, *flags)["statistics"]


def records(faltung, *flags):
    return faltung.json("store", "list", *flags)["records"]


def test_a_second_process_times_and_compiles_nothing(faltung, device):
    assert statistics(faltung, "--device", device)["candidates_timed"] > 0
    second = statistics(faltung, "--device", device)
    assert (second["candidates_timed"], second["compilations"], second["store_hits"]) == (0, 0, 1)


def test_the_log_is_a_file_that_explain_accepts(faltung, device, tmp_path, monkeypatch):
    monkeypatch.setenv("FALTUNG_LOG", "1")
    (line,) = faltung("tune", LAYER, "--device", device).stderr.splitlines()
    assert line.startswith(f"{LAYER} # faltung {device}")
    monkeypatch.setenv("FALTUNG_LOG", "log.txt")
    faltung("tune", LAYER, "--device", device, "--algorithm", "cudnn:magic")
    assert "falling back from the pinned cudnn:magic" in (tmp_path / "log.txt").read_text()
    monkeypatch.delenv("FALTUNG_LOG")
    for source in (line, "log.txt", f"{LAYER} # see /a/path"):
        result = faltung.json("explain", source, "--device", device)["results"][0]
        assert result["problem"] == LAYER


def test_flags_reach_the_engine(faltung):
    def pick(*flags):
        return faltung.json("tune", LAYER, *CPU, *flags)["results"][0]

    assert pick("--select", "heuristic")["estimated"]
    assert pick("--workspace-limit", "0")["algorithm"] == "simple"
    assert pick("--algorithm", "implicit_gemm:lanes=patches")["config"] == "lanes=patches"
    assert "magic" in faltung("tune", LAYER, "--algorithm=cudnn:magic", "--strict", status=1).stdout
    assert not pick()["estimated"]
    wider = LAYER.replace("12x12", "12x13")
    assert faltung.json("tune", wider, *CPU, "--retune", "when_far")["results"][0]["estimated"]
    assert not faltung.json("tune", wider, *CPU)["results"][0]["estimated"]


def test_export_ships_as_a_layer_or_by_import(faltung, tmp_path):
    faltung("tune", LAYER, *CPU)
    assert LAYER in faltung("store", "list").stdout
    assert faltung.json("store", "export", "shipped")["exported"] == 1
    assert faltung.json("store", "clear")["removed"] == 1
    assert statistics(faltung, *CPU, "--store", "none:shipped")["tunings"] == 0
    assert records(faltung) == []
    assert faltung.json("store", "import", "shipped")["imported"] == 1
    assert statistics(faltung, *CPU)["tunings"] == 0
    (tmp_path / "cut").write_bytes((tmp_path / "shipped").read_bytes()[:-20])
    assert faltung.json("store", "import", "cut", status=1)["skipped"] == 1


def test_prune_and_the_device_filter(faltung):
    faltung("tune", LAYER.removeprefix("forward"), *CPU)
    damaged, old, _ = (record["path"] for record in records(faltung, *CPU))
    os.truncate(damaged, 10)
    os.utime(old, (0, 0))
    assert "unreadable" in faltung("store", "list").stdout
    assert len(records(faltung, *CPU)) == 2
    assert faltung.json("store", "prune", "--max-days", 30)["removed"] == 2
    assert faltung.json("store", "prune", "--max-size", "1K")["removed"] == 1


def test_killed_tuners_lose_no_layer_that_they_reported(faltung, tmp_path):
    tuners = []
    for number in range(16):
        sizes = range(4 + number, 60 + number)
        (tmp_path / f"{number}").write_text("".join(f"forward x=1x2x{n} w=2x2x3\n" for n in sizes))
        command = [faltung.path, "tune", tmp_path / f"{number}", *CPU]
        tuners.append(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
    lines = []
    for tuner in tuners[::-2]:
        lines += [tuner.stdout.readline() for _ in range(4)]
        tuner.kill()
    for tuner in tuners:
        lines += tuner.stdout.readlines()
        tuner.wait()
    reported = {" ".join(line.split()[:3]) for line in lines if line.startswith("forward")}
    stored = records(faltung)
    assert len(reported) >= 56
    assert reported <= {record["subject"] for record in stored}
    assert {record["kind"] for record in stored} == {"ranking"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["tune", LAYER, "--select", "best"], "best"),
        (["tune", LAYER, "--workspace-limit", "lots"], "'lots'"),
        (["tune", LAYER, "--algorithm", "pad("], "'pad('"),
        (["store"], "subcommand"),
        (["store", "import", "missing"], "cannot read missing"),
        (["store", "prune", "--max-size", "5%"], "'5%'"),
        (["store", "clear", "--store", "none"], "no folder"),
    ],
)
def test_bad_input_exits_with_2(faltung, arguments, message):
    assert message in faltung(*arguments, status=2).stderr


@pytest.mark.parametrize("name", ["FALTUNG_SELECT", "FALTUNG_WORKSPACE_LIMIT", "FALTUNG_LOG"])
def test_a_bad_variable_is_named(faltung, monkeypatch, name):
    monkeypatch.setenv(name, "no/such")
    assert name in faltung("tune", LAYER, status=2).stderr
