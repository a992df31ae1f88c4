"""Two local processes under DistributedDataParallel."""

import datetime
import json
import os

import faltung.torch
import pytest
import torch
from torch import distributed, nn


def train(rank, folder, stores):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed.init_process_group(
        "gloo", f"file://{folder}/meeting", datetime.timedelta(seconds=60), 2, rank
    )
    torch.manual_seed(rank)
    layers = nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3, groups=4), nn.ConvTranspose2d(8, 4, 2, 2)
    )
    model = nn.parallel.DistributedDataParallel(faltung.torch.accelerate(layers))
    lines = []
    faltung.torch.configure(store=stores[rank], log=lines.append)

    def step():
        model(torch.randn(2, 3, 12, 12)).square().mean().backward()
        return rank

    def tuned_by(action):
        lines.clear()
        action()
        return [line.partition(" #")[0] for line in lines if "by timing" in line]

    report = {"share": tuned_by(lambda: faltung.torch.tune_across_ranks(step))}
    report["tuned_later"] = tuned_by(step)
    report["picks"] = sorted(line.partition(" (")[0] for line in lines)
    report["tuned_again"] = tuned_by(lambda: faltung.torch.tune_across_ranks(step))
    report["gradient"] = layers[0].weight.grad.tolist()
    (folder / f"{rank}.json").write_text(json.dumps(report))
    distributed.destroy_process_group()


@pytest.mark.parametrize("names", [("one", "one"), ("own", None)], ids=["shared", "own-and-none"])
def test_ranks_split_the_tuning_and_agree(tmp_path, monkeypatch, names):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    stores = ["none" if name is None else tmp_path / name for name in names]
    torch.multiprocessing.spawn(train, (tmp_path, stores), nprocs=2)
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    # Three passes of three layers, less the gradient of the input, and two bias gradients.
    assert len(first["share"]) == len(second["share"]) == 5
    assert len({*first["share"], *second["share"]}) == len(first["picks"]) == 10
    for key in ("picks", "gradient"):
        assert first[key] == second[key]
    for report in (first, second):
        assert report["tuned_later"] == report["tuned_again"] == []
