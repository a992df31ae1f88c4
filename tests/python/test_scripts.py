"""The examples and the comparison, run as their users run them."""

import json
import os
import re
import sys
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]
COMPARE = (sys.executable, ROOT / "bench/compare.py")
TABLE = """\
name,family,batch,in_channels,size,out_channels,kernel,stride,pad,groups
plain,dense,2,8,9x9,8,3x3,2,1,1
causal,1d,2,8,20,8,4,1,3:0,8
skipped,other,2,8,9x9,8,1x1,1,0,1
"""


def test_learn_filter(run):
    assert run(sys.executable, ROOT / "examples/learn_filter.py").stdout == "[0.25 0.5  0.25]\n"


@pytest.mark.slow
def test_train(run):
    lines = run(sys.executable, ROOT / "examples/train.py").stdout.splitlines()
    _, plain, accelerated = np.loadtxt(lines[1:]).T
    np.testing.assert_allclose(accelerated, plain, rtol=1e-3)
    assert accelerated[-1] < accelerated[0] / 10


@pytest.mark.skipif(
    "FALTUNG_DOWNLOAD_MODELS" not in os.environ, reason="FALTUNG_DOWNLOAD_MODELS is not set"
)
def test_classify(run):
    from matplotlib import cbook

    portrait = cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)
    label = run(sys.executable, ROOT / "examples/classify.py", portrait).stdout.splitlines()[0]
    assert label.startswith(("bow tie", "military uniform", "mortarboard"))


@pytest.mark.slow
def test_compare_layers(run, tmp_path, device):
    (tmp_path / "layers.csv").write_text(TABLE)
    flags = ["--family=dense,1d", "--json=rows.json", "--chart=chart.svg", "--device", device]
    printed = run(*COMPARE, "layers", "layers.csv", *flags).stdout
    rows = json.loads((tmp_path / "rows.json").read_text())["rows"]
    assert [row["name"] for row in rows] == (["plain"] * 3 + ["causal"] * 3) * 2
    assert all(min(row["floor_seconds"], row["faltung_seconds"]) > 0 for row in rows)
    ratios = [row["pytorch_seconds"] / row["faltung_seconds"] for row in rows[6:]]
    mean = np.prod(ratios) ** (1 / 6)
    assert printed.splitlines()[-1].split()[1:4] == ["nhwc", "all", f"{mean:.2f}"]
    assert f"<!-- {mean:.1f} -->" in (tmp_path / "chart.svg").read_text()

    # A run that was cut short in its second setting has no total for that.
    cut = {"mode": "layers", "machine": "", "commit": "", "rows": rows[:9]}
    (tmp_path / "rows.json").write_text(json.dumps(cut))
    (tmp_path / "page.md").write_text("<!-- table layers -->\n<!-- end -->\n")
    run(*COMPARE, "table", "rows.json", "page.md", "layers")
    assert re.search(r"\| All \| \d[^|]+\|  \|\n", (tmp_path / "page.md").read_text())


@pytest.mark.slow
def test_compare_fusion(run, tmp_path, device):
    (tmp_path / "layers.csv").write_text(TABLE)
    flags = ["--family=dense,1d", "--layout=nhwc", "--json=rows.json", "--device", device]
    printed = run(*COMPARE, "fusion", "layers.csv", *flags).stdout
    plain, causal = json.loads((tmp_path / "rows.json").read_text())["rows"]
    assert (plain["name"], causal["name"]) == ("plain", "causal")
    assert printed.split()[-1] == f"{causal['fused_seconds'] / causal['plain_seconds']:.2f}"


@pytest.mark.slow
def test_compare_models_and_their_table(run, tmp_path, device):
    flags = ["--batch=2", "--layout=nhwc", "--json=rows.json", "--device", device]
    ways = ["eager", "graph"] if device == "cuda" else ["eager"]
    printed = run(*COMPARE, "models", "test_resnet", f"--as={','.join(ways)}", *flags).stdout
    rows = json.loads((tmp_path / "rows.json").read_text())["rows"]
    assert [(row["stage"], row["part"]) for row in rows] == [("training", way) for way in ways]
    speed_up = f"{rows[-1]['pytorch_seconds'] / rows[-1]['faltung_seconds']:.2f}"
    assert printed.split()[-2] == speed_up

    page = tmp_path / "page.md"
    page.write_text("Before\n<!-- table steps -->\nold\n<!-- end -->\nAfter\n")
    run(*COMPARE, "table", "rows.json", page, "steps")
    before, _, _, _, *written, _, source, _, after = page.read_text().splitlines()
    assert (before, after) == ("Before", "After")
    assert written[-1].split(" | ")[3] == speed_up
    assert ", commit " in source
    run(*COMPARE, "table", "rows.json", page, "steps", "--brief")
    assert f" ms, {speed_up}x |" in page.read_text()


@pytest.mark.slow
def test_compare_starts_and_compiled_inference(run, tmp_path, device):
    flags = ["--batch=2", "--layout=nhwc", "--json=rows.json", "--device", device]
    stages = ["--stage=inference,tuning,sizes", "--seconds=2", "--as=compiled"]
    run(*COMPARE, "models", "test_resnet", *stages, *flags)
    rows = {row["part"]: row for row in json.loads((tmp_path / "rows.json").read_text())["rows"]}
    for part in ("compiled", "first step", "final step", "all images, warm store"):
        assert min(rows[part]["pytorch_seconds"], rows[part]["faltung_seconds"]) > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "command", [["serving", "test_resnet:2", "--seconds=1"], ["signals", "300x40:17x17"]]
)
def test_compare_with_other_libraries(run, tmp_path, command):
    run(*COMPARE, *command, "--json=rows.json")
    row = json.loads((tmp_path / "rows.json").read_text())["rows"][-1]
    page = tmp_path / "page.md"
    page.write_text("<!-- table peers -->\n<!-- end -->\n")
    run(*COMPARE, "table", "rows.json", page, "peers")
    best = min(row["seconds"][peer] for peer in row["peers"])
    assert f"({best / row['seconds']['Faltung']:.2f}x)" in page.read_text()


@pytest.mark.slow
def test_the_table_of_blocks_holds_ours_against_the_better_peer(run, tmp_path):
    times = {"seconds": [4e-3, 3e-3, 2e-3], "wall_seconds": [5, 6, 4], "compile_seconds": [10, 12]}
    row = {"name": "net:8", "setting": "bf16 nhwc", "peak_bytes": [100, 200, 90], **times}
    blocks = {"mode": "blocks", "machine": "", "commit": "", "rows": [row]}
    (tmp_path / "rows.json").write_text(json.dumps(blocks))
    page = tmp_path / "page.md"
    page.write_text("<!-- table blocks -->\n<!-- end -->\n")
    run(*COMPARE, "table", "rows.json", page, "blocks")
    line = "| net, batch 8, bf16 nhwc | 4 | 3 | 2 | 1.50 | 1.25 | 0.90 | 1.20 |"
    assert line in page.read_text()


@pytest.mark.slow
def test_compare_calls(run, tmp_path, device):
    run(*COMPARE, "calls", "--layout=nhwc", "--json=rows.json", "--device", device)
    rows = json.loads((tmp_path / "rows.json").read_text())["rows"]
    assert [row["stage"] for row in rows] == ["inference", "forward", "backward"] * 3
    for side in ("pytorch_seconds", "faltung_seconds"):
        assert all(row[side] > 0 for row in rows)

    page = tmp_path / "page.md"
    page.write_text("<!-- table calls -->\n<!-- end -->\n")
    run(*COMPARE, "table", "rows.json", page, "calls")
    times = (rows[0][side] * 1e6 for side in ("pytorch_seconds", "faltung_seconds"))
    assert "| {:.1f} / {:.1f} |".format(*times) in page.read_text().splitlines()[3]
