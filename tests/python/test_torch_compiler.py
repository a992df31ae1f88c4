"""torch.compile(model, backend="faltung"), as a user meets it."""

import copy
import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import faltung.torch
import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from faltung.torch._compiler import memory, operator, prepared, program
from torch import nn


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    torch.manual_seed(0)
    faltung.torch.configure(select="heuristic")
    with torch.no_grad():
        yield


def compiled(model, **settings):
    return torch.compile(model, backend="faltung", fullgraph=True, **settings)


def norm(channels):
    layer = nn.BatchNorm2d(channels).eval()
    for tensor in (layer.weight, layer.running_var):
        tensor.uniform_(0.5, 2)
    for tensor in (layer.bias, layer.running_mean):
        tensor.normal_()
    return layer


class Inverted(nn.Module):
    def __init__(self):
        super().__init__()
        self.expand = nn.Sequential(nn.Conv2d(8, 24, 1, bias=False), norm(24), nn.ReLU6())
        self.spatial = nn.Sequential(nn.Conv2d(24, 24, 3, 1, 1, groups=24), norm(24), nn.SiLU())
        self.gate = nn.Sequential(nn.Conv2d(24, 4, 1), nn.ReLU(), nn.Conv2d(4, 24, 1), nn.Sigmoid())
        self.project = nn.Sequential(nn.Conv2d(24, 8, 1), norm(8))

    def forward(self, x):
        wide = self.spatial(self.expand(x))
        return x + self.project(wide * self.gate(wide.mean((2, 3), keepdim=True)))


def small():
    return nn.Sequential(nn.Conv2d(3, 8, 3), norm(8), nn.ReLU(), nn.Conv2d(8, 8, 1))


def expect_right(function, model, *inputs):
    results, expected = function(*inputs), model(*inputs)
    torch.testing.assert_close(results, expected, rtol=1e-4, atol=1e-4, check_stride=True)


def blocks():
    return [row for row in faltung.torch.summary().rows if row.direction == "block"]


def test_a_model_runs_in_blocks_between_inductors_kernels():
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.MaxPool2d(2), Inverted(), Inverted(), nn.Flatten(), nn.Softmax(1)
    ).eval()
    fast = compiled(model, dynamic=True)
    for shape in [(2, 3, 20, 22), (3, 3, 16, 30), (2, 3, 20, 22)]:
        with torch.compiler.set_stance("fail_on_recompile" if blocks() else "default"):
            expect_right(fast, model, torch.rand(shape))
    fused = {row.name: row.fused for row in blocks()}
    assert fused["2.expand.0"] == "batch norm, relu6"
    assert fused["2.project.0"] == "bias, batch norm, residual"
    assert "fused: bias, batch norm, silu" in str(faltung.torch.summary())


@pytest.mark.usefixtures("without_inductor")
@pytest.mark.parametrize("batch", [1, 4])
def test_a_depthwise_layer_and_its_neighbours_run_row_by_row(batch, monkeypatch):
    def bottleneck(stride):
        wide = nn.Conv2d(48, 48, 3, stride, 1, groups=48)
        return nn.Sequential(nn.Conv2d(8, 48, 1), nn.SiLU(), wide, norm(48), nn.Conv2d(48, 8, 1))

    stem, *layers = nn.ModuleList([nn.Conv2d(3, 8, 1), *map(bottleneck, (1, 1, 2, 1))])

    def model(x):
        first = stem(x)
        x = layers[0](first) + first
        x = layers[2](layers[1](x) - x)
        wide = layers[3][:4](x)
        return layers[3][4](wide) + x, wide, first

    # With little room, the batch goes in slices.
    monkeypatch.setattr(memory, "_BYTES_PER_THREAD", 1 << 18)
    monkeypatch.setattr(program._native, "sequence_gains", lambda _: True)
    fast, x = compiled(model), torch.rand(batch, 3, 40, 36)
    for _ in range(2):
        expect_right(fast, model, x)
        layers[1][2].weight.data[5].neg_()
        layers[0][3].running_mean += 1
    assert sum(row.calls for row in blocks() if row.pick == "sequence") >= 2 * 8


@pytest.mark.slow
def test_the_backend_needs_no_import(run):
    script = "import torch._dynamo; print(torch._dynamo.lookup_backend('faltung').__module__)"
    assert run(sys.executable, "-c", script).stdout == "faltung.torch._compiler\n"


CHANGES = {
    "in place": lambda model: model[0].weight.mul_(2),
    "one element through data": lambda model: model[3].weight.data[5, 6].fill_(3),
    "through numpy": lambda model: model[0].bias.detach().numpy().fill(1),
    "two that swap places": lambda model: model[3].weight.copy_(model[3].weight.flip(0)),
    "new data": lambda model: setattr(model[3].bias, "data", torch.ones(8)),
    "statistics": lambda model: (model.train()(torch.rand(2, 3, 9, 9)), model.eval()),
    "a state dict": lambda model: model.load_state_dict(small().state_dict()),
    "another layer": lambda model: model.__setitem__(3, nn.Conv2d(8, 16, 1)),
}


@pytest.mark.usefixtures("without_inductor")
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_of_the_weights_shows_in_the_next_call(change):
    model = small().eval()
    fast, images = compiled(model), [torch.rand(1, 3, 9, 9), torch.rand(2, 3, 12, 9)]
    for x in images * 2:
        fast(x)
    CHANGES[change](model)
    for x in (*images, torch.rand(2, 3, 7, 7)):
        expect_right(fast, model, x)


@pytest.mark.usefixtures("without_inductor")
@pytest.mark.parametrize("batch", [1, 3, 9])
def test_layers_on_one_pixel_follow_their_weights(batch):
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(), nn.Linear(8, 37)
    model, x = nn.Sequential(Inverted(), *head).eval(), torch.rand(batch, 8, 6, 5)
    fast = compiled(model, dynamic=False)
    for layer in (model[0].gate[0], model[0].gate[2], model[-1]):
        expect_right(fast, model, x)
        layer.weight.data.mul_(-3)
        layer.bias.data = torch.randn(len(layer.bias) + 1)[1:]
        expect_right(fast, model, x)
    assert ("4" in {row.name for row in blocks()}) == (batch < 9)


def test_filters_are_folded_once_and_freed_with_their_model(monkeypatch):
    folds = []
    fold = prepared.fold_on_cpu
    monkeypatch.setattr(prepared, "fold_on_cpu", lambda *given: folds.append(1) or fold(*given))
    first, second, x = small().eval(), small().eval(), torch.rand(1, 3, 9, 9)
    for turn, model in enumerate((first, second) * 3):
        folds.clear()
        expect_right(compiled(model), model, x)
        assert bool(folds) == (turn < 2)
    # A new bias needs no new filter.
    second[1].running_mean += 1
    expect_right(compiled(second), second, x)
    assert len(folds) == 1
    (runner,) = operator._runners[second[0].weight.untyped_storage()].values()
    runner = weakref.ref(runner)
    del model, first, second
    torch.compiler.reset()
    gc.collect()
    assert runner() is None


@pytest.mark.usefixtures("without_inductor")
def test_inference_mode_and_weights_at_any_address():
    with torch.inference_mode():
        model, x = small().eval(), torch.rand(1, 3, 9, 9)
        for name, parameter in list(model[0].named_parameters()):
            memory = bytearray(2 + parameter.nbytes)
            memory[2:] = parameter.numpy().tobytes()
            odd = torch.frombuffer(memory, dtype=torch.float32, offset=2).view(parameter.shape)
            setattr(model[0], name, nn.Parameter(odd))
        expect_right(compiled(model), model, x)
    assert blocks()[0].fused == "bias, batch norm, relu"


@pytest.mark.usefixtures("without_inductor")
def test_freezing_covers_parameters_alone():
    layer, x, shift = nn.Conv2d(3, 8, 3), torch.rand(1, 3, 9, 9), torch.ones(8, 1, 1)
    fast = compiled(lambda x, shift: layer(x) + shift, options={"freezing": True})
    before = fast(x, shift)
    layer.weight.data.zero_()
    torch.testing.assert_close(fast(x, shift.add_(2)), before + 2)
    assert blocks()[0].fused == "bias, shift"


@pytest.mark.usefixtures("without_inductor")
def test_filters_that_the_graph_makes_and_a_function_that_turns_gradients_off():
    layer = nn.utils.parametrizations.weight_norm(nn.Conv1d(8, 8, 3))

    @torch.no_grad()
    def model(x):
        blurred = F.conv1d(x, torch.ones(8, 1, 5), groups=8).cumsum(2)
        return layer(blurred).relu()

    fast, x = compiled(model), torch.rand(2, 8, 30)
    for _ in range(2):
        with torch.enable_grad():
            expect_right(fast, model, x)
        layer.parametrizations.weight.original0.mul_(3)
    assert [row.calls for row in blocks()] == [2, 2]


@pytest.mark.usefixtures("without_inductor")
def test_a_mean_far_from_zero_costs_no_more_accuracy_than_in_pytorch():
    model = nn.Sequential(nn.Conv2d(16, 16, 3), nn.BatchNorm2d(16, momentum=None))
    model[0].weight.abs_()
    x = 100 + torch.randn(4, 16, 12, 12)
    model(x)
    assert (model[1].running_mean > 900 * model[1].running_var.sqrt()).all()
    exact = copy.deepcopy(model.eval()).double()(x.double())
    assert (compiled(model)(x) - exact).norm() < 1.5 * (model(x) - exact).norm()


@pytest.mark.usefixtures("without_inductor")
def test_what_is_not_fused_still_runs_on_faltung_and_the_summary_says_why():
    model, x = small(), torch.rand(2, 3, 9, 9)
    model.eval().double()
    expect_right(compiled(model), model, x.double())
    (reason,) = faltung.torch.summary().unfused
    assert reason.startswith(
        "Not fused: it is torch.float64 on cpu, where these blocks are torch.float32"
    )
    assert reason.endswith("(0, 3)")
    assert not blocks()


@pytest.mark.usefixtures("without_inductor")
def test_tuning_goes_on_beside_the_calls_until_a_wait():
    faltung.torch.configure(select="deferred", store="none")
    model, x = small().eval(), torch.rand(1, 3, 30, 30)
    fast = compiled(model)
    expect_right(fast, model, x)
    assert [row.is_pending for row in blocks()] == [True, True]
    faltung.torch.wait()
    assert [row.is_pending for row in blocks()] == [False, False]
    tunings = faltung.torch.engine().statistics().tunings
    expect_right(fast, model, x)
    statistics = faltung.torch.engine().statistics()
    assert (statistics.tunings, statistics.pending) == (tunings, 0)


@pytest.mark.usefixtures("without_inductor")
def test_threads_share_a_model_at_many_sizes():
    model = nn.Sequential(small(), Inverted()).eval()
    fast = compiled(model, dynamic=True)
    fast(torch.rand(2, 3, 9, 10))

    def work(number):
        with torch.no_grad():
            expect_right(fast, model, torch.rand(2, 3, 11 + number % 7, 20))

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(60)))


@torch.library.custom_op("faltung_tests::first_row", mutates_args=())
def first_row(x: torch.Tensor) -> torch.Tensor:
    return x.as_strided([4], [1]).clone()


first_row.register_fake(lambda x: x.new_empty(4))


def test_channels_last_does_not_show():
    layer = nn.Conv2d(8, 8, 3)

    def model(x, total):
        y = layer(x)
        total.add_(y)
        pooled = F.max_pool2d(layer(y), 2)
        return y, y[:, 1:].transpose(2, 3), first_row(pooled + 1), pooled.as_strided([5], [2])

    x, totals = torch.rand(2, 8, 9, 9), [torch.zeros(2, 8, 7, 7) for _ in range(2)]
    results = compiled(model)(x, totals[0])
    torch.testing.assert_close(results, model(x, totals[1]), check_stride=True)
    torch.testing.assert_close(*totals)
    assert results[0].untyped_storage() is results[1].untyped_storage()
