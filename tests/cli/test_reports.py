"""The commands that work through layers."""

import os
import pty
import subprocess
from pathlib import Path

import pytest

LAYER = "x=2x8x12x12 w=8x8x3x3 pad=1"
TABLE = (
    "name,family,batch,in_channels,size,out_channels,kernel\n"
    "a,flat,2,4,9x9,4,3\nb,flat,1,2,8x8,6,1\nc,line,1,3,30,3,5\n"
)


def problems(document):
    return [result["problem"] for result in document["results"]]


def test_tune_shows_pick_time_throughput_and_workspace(faltung, device):
    done = faltung("tune", LAYER, "--device", device)
    headings, *rows = done.stdout.splitlines()[1:]
    assert headings.split() == ["layer", "time", "throughput", "workspace", "pick"]
    assert [row.split()[0] for row in rows] == ["forward", "backward_data", "backward_filter"]
    assert all("FLOP/s" in row for row in rows)
    assert done.stderr == ""


def test_explain_gives_each_candidate_a_time_or_a_reason(faltung, device):
    (result,) = faltung.json("explain", "x=0x3x4 w=2x3x1", "--pass=forward", "--device", device)[
        "results"
    ]
    pick, *others = result["candidates"]
    assert (pick["algorithm"], pick["workspace_bytes"]) == ("simple", 0)
    assert pick["seconds"] > 0
    assert others
    assert all(other["reason"] for other in others)


def test_verify_all_checks_every_timed_candidate(faltung, device):
    document = faltung.json("verify", f"forward {LAYER}", "--all", "--device", device)
    checks = document["results"][0]["checks"]
    assert document["passed"]
    assert len(checks) > 1
    assert all(0 < check["error"] < check["bound"] == 1e-5 for check in checks)


def test_bench_compares_with_its_yardstick(faltung, device):
    document = faltung.json("bench", f"forward {LAYER}", "--device", device)
    (result,) = document["results"]
    if device == "cpu":
        ratio = result["flops"] / result["seconds"] / document["peak_flops"]
    else:
        ratio = result["cudnn"]["seconds"] / result["seconds"]
    assert document["geometric_means"] == {"all forward": pytest.approx(ratio)}


def test_filters_and_variants(faltung):
    flags = ["--family", "flat", "--pass", "forward", "--dtype", "f16,f64", "--batch", "3"]
    assert problems(faltung.json("tune", "-", *flags, "--device", "cpu", stdin=TABLE)) == [
        f"forward {shapes} dtype={dtype}"
        for dtype in ("f16", "f64")
        for shapes in ("x=3x4x9x9 w=4x4x3x3", "x=3x2x8x8 w=6x2x1x1")
    ]


def test_a_sample_is_whole_layers_and_follows_its_seed(faltung, tmp_path):
    (tmp_path / "shapes").write_text("\n".join(f"ic1oc1iw{size}kw1" for size in range(1, 50)))

    def sample(seed):
        flags = ["--sample", 4, "--seed", seed, "--device", "cpu"]
        return problems(faltung.json("tune", "shapes", *flags))

    assert len(sample(1)) == 12
    assert sample(1) == sample(1) != sample(2)


def test_the_shipped_layer_lists_parse(faltung):
    for path in (Path(__file__).parents[2] / "bench").glob("*.tsv"):
        flags = ["--pass", "forward", "--batch", 0, "--device", "cpu"]
        rows = len(path.read_text().splitlines()) - 1
        assert len(problems(faltung.json("tune", path, *flags))) == rows


def test_a_layer_that_cannot_run_fails_alone(faltung):
    layers = f"forward x=1000000x1000x100000 w=1x1000x1\nforward {LAYER}"
    document = faltung.json("tune", "-", "--device", "cpu", stdin=layers, status=1)
    assert "cannot allocate" in document["results"][0]["failure"]
    assert document["results"][1]["seconds"] > 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["tune", "missing.tsv"], "cannot read missing.tsv"),
        (["tune", "x=1x2x8 w=1x3x3"], "w (1x3x3) has 3 input channels"),
        (["tune", LAYER, "--device", "tpu"], "'tpu'"),
        (["tune", LAYER, "--device", "cuda:99"], "cuda:99"),
        (["tune", LAYER, "--name", "typo"], "'typo'"),
        (["verify", os.devnull], "no layer"),
        (["verify", LAYER, "--dtype", "f8"], "f8"),
        (["tune", "/dev/zero"], "longer than 64 MiB"),
        (["tune", LAYER, "--axis", "N=1"], "only with a model"),
        (["convolve"], "subcommand"),
    ],
)
def test_bad_input_exits_with_2(faltung, arguments, message):
    done = faltung(*arguments, status=2)
    assert message in done.stderr
    assert done.stdout == ""


@pytest.mark.parametrize(
    "command", ["run", "tune", "bench", "explain", "verify", "store", "devices"]
)
def test_help(faltung, command):
    assert "--device" in faltung(command, "--help").stdout


def test_a_terminal_gets_a_progress_bar(faltung):
    ours, theirs = pty.openpty()
    arguments = [faltung.path, "tune", LAYER, "--device", "cpu"]
    done = subprocess.run(arguments, stdout=subprocess.PIPE, stderr=theirs, check=True)
    os.close(theirs)
    assert b"] 1/3 forward" in os.read(ours, 4096)
    assert b"1/3" not in done.stdout
    os.close(ours)
