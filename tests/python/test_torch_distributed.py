"""Two local processes under DistributedDataParallel and FSDP."""

import copy
import datetime
import json
import os

import faltung.torch
import pytest
import torch
from strategies import calls_on
from torch import distributed, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from training_cases import compiled, fused_words, small


def meet(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed.init_process_group(
        "gloo", f"file://{folder}/meeting", datetime.timedelta(seconds=60), 2, rank
    )
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3, groups=4), nn.ConvTranspose2d(8, 4, 2, 2)
    )


def train(rank, folder, stores):
    layers = meet(rank, folder)
    torch.manual_seed(rank)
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


@pytest.mark.parametrize(
    "names",
    [pytest.param(("one", "one"), marks=pytest.mark.slow), ("own", None)],
    ids=["shared", "own-and-none"],
)
def test_ranks_split_the_tuning_and_agree(tmp_path, monkeypatch, names):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    stores = ["none" if name is None else tmp_path / name for name in names]
    torch.multiprocessing.spawn(train, (tmp_path, stores), nprocs=2)
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    # Three passes of three layers, less the gradient of the input, and the last bias gradient.
    assert sorted(len(report["share"]) for report in (first, second)) == [4, 5]
    assert len({*first["share"], *second["share"]}) == len(first["picks"]) == 9
    for key in ("picks", "gradient"):
        assert first[key] == second[key]
    for report in (first, second):
        assert report["tuned_later"] == report["tuned_again"] == []


def train_in_shards(rank, folder):
    plain = meet(rank, folder)
    batches = torch.randn(2, 2, 3, 12, 12)
    plain(batches.flatten(0, 1)).square().mean().backward()
    engine = faltung.torch.configure(select="heuristic")
    mesh = init_device_mesh("cpu", (2,))
    for start in (faltung.torch.accelerate, lambda _: faltung.torch.enable()):
        model, before = copy.deepcopy(plain), calls_on(engine)
        start(model)
        for part in (*model, model):
            fully_shard(part, mesh=mesh)
        model(batches[rank]).square().mean().backward()
        assert calls_on(engine) == before + 9
        for shard, whole in zip(model.parameters(), plain.parameters(), strict=True):
            torch.testing.assert_close(shard.grad.full_tensor(), whole.grad)
    distributed.destroy_process_group()


def test_sharded_gradients_are_those_of_the_whole_batch(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert torch.multiprocessing.spawn(train_in_shards, (tmp_path,), nprocs=2) is None


class OnTheHost:
    """A collective for FSDP. Gloo takes no GPU's shards, and NCCL wants a GPU for each rank."""

    def __init__(self, collective):
        self.collective = collective

    def allocate(self, size, **settings):
        return torch.empty(*size, **settings)

    def __call__(self, output_tensor, input_tensor, **settings):
        result = output_tensor.cpu()
        self.collective(result, input_tensor.cpu(), **settings | {"async_op": False})
        output_tensor.copy_(result)


def train_blocks(rank, folder, device):
    meet(rank, folder)
    faltung.torch.configure(select="heuristic")
    torch.backends.cudnn.allow_tf32 = False
    plain, batches = small().to(device), torch.rand(2, 3, 1, 10, 10, device=device)

    def gradients_of(model, call, inputs):
        for batch in inputs:
            (call(batch).square().mean() / len(inputs)).backward()
        return [getattr(one.grad, "to_local", one.grad.clone)() for one in model.parameters()]

    def expect(model, call, inputs, part=lambda whole: whole):
        peer = copy.deepcopy(plain)
        own = gradients_of(model, compiled(call), [batches[rank]])
        wanted = list(map(part, gradients_of(peer, peer, inputs)))
        torch.testing.assert_close(own, wanted, rtol=1e-3, atol=1e-5)

    model = copy.deepcopy(plain)
    expect(model, nn.parallel.DistributedDataParallel(model), batches)
    assert "batch norm and relu6 before it" in fused_words()
    # PyTorch has none on a CPU.
    if device == "cuda":
        model = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(plain))
        expect(model, nn.parallel.DistributedDataParallel(model), [batches.flatten(0, 1)])
    model, mesh = copy.deepcopy(plain), DeviceMesh.from_group(distributed.group.WORLD, device)
    for part in (model[3], model):
        fully_shard(part, mesh=mesh)
        part.set_custom_all_gather(OnTheHost(distributed.all_gather_into_tensor))
        part.set_custom_reduce_scatter(OnTheHost(distributed.reduce_scatter_tensor))
    expect(model, model, batches, lambda whole: whole.chunk(2)[rank])
    distributed.destroy_process_group()


@pytest.mark.slow
def test_fused_blocks_on_two_ranks(tmp_path, monkeypatch, device):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert torch.multiprocessing.spawn(train_blocks, (tmp_path, device), nprocs=2) is None
