"""Training under backend="faltung". Where a test allows it, a CPU stands in for a GPU's blocks."""

import copy
import functools

import faltung.torch
import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from torch import nn
from torch.utils.checkpoint import checkpoint
from training_cases import (
    Function,
    RandomNetwork,
    compiled,
    expect_training_as_in_pytorch,
    fused_words,
    small,
    step_of,
    with_random_weights,
    without_kinks,
)


@pytest.fixture(autouse=True)
def fresh_compiler(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.compiler.reset()
    torch.manual_seed(0)
    faltung.torch.configure(select="heuristic")


def images(device, batch=4, side=10):
    return torch.rand(batch, 1, side, side, device=device) ** 3 * 5


@pytest.mark.parametrize(
    "seeds",
    [range(10), *(pytest.param(range(at, at + 20), marks=pytest.mark.slow) for at in (10, 30, 50))],
)
@pytest.mark.usefixtures("without_code_generation")
def test_random_networks(seeds, gpu_or_stand_in):
    for seed in seeds:
        torch.compiler.reset()
        case = RandomNetwork(seed)
        own, peer = expect_training_as_in_pytorch(
            case.model.to(gpu_or_stand_in), case.input.to(gpu_or_stand_in)
        )
        assert own["result"].dim_order() == peer["result"].dim_order(), seed
    assert fused_words() >= {"statistics", "gradient of its input", "bias"}


@pytest.mark.parametrize(
    "seed", [pytest.param(one, marks=pytest.mark.slow) for one in range(100, 106)]
)
def test_random_networks_through_inductor(seed, device):
    case = RandomNetwork(seed)
    expect_training_as_in_pytorch(case.model.to(device), case.input.to(device))


def test_every_kind_of_norm_through_inductor(device):
    expect_training_as_in_pytorch(small().to(device), images(device))
    assert fused_words() >= {
        "batch norm and relu6 before it",
        "instance norm and leaky_relu before it",
    }
    assert {row.direction for row in faltung.torch.summary().rows} == {
        "forward",
        "backward_data",
        "backward_filter",
    }


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("casts_weights", [False, True])
@pytest.mark.usefixtures("without_code_generation")
def test_half_types(gpu_or_stand_in, dtype, casts_weights):
    def autocast(model, call, x):
        with torch.autocast(gpu_or_stand_in, dtype, enabled=x.dtype == torch.float32):
            return step_of(model, lambda one: call(one).to(x.dtype), x)

    x = images(gpu_or_stand_in, 8, 16).to(dtype if casts_weights else torch.float32)
    expect_training_as_in_pytorch(without_kinks(small()).to(gpu_or_stand_in), x, autocast)
    assert "instance norm and sigmoid before it" in fused_words()


@pytest.mark.parametrize("momentum", [0.2, None])
@pytest.mark.usefixtures("without_code_generation")
def test_accumulated_steps_and_then_eval_mode(gpu_or_stand_in, momentum):
    def run(model, call, x):
        for factor in (1, 3, -1):
            results = step_of(model, call, x * factor)
        results = copy.deepcopy(results)
        model.eval()
        with torch.no_grad():
            results["in eval mode"] = call(x)
        frozen = step_of(model, call, x)
        return results | {f"frozen {name}": one for name, one in frozen.items()}

    expect_training_as_in_pytorch(small(momentum).to(gpu_or_stand_in), images(gpu_or_stand_in), run)


@pytest.mark.usefixtures("without_code_generation")
def test_checkpointing(gpu_or_stand_in):
    layers = small()
    model = Function(
        lambda x, first, rest: rest(checkpoint(first, x, use_reentrant=False)),
        layers[:4],
        layers[4:],
    )
    model.to(gpu_or_stand_in)

    # Only eager PyTorch updates the running statistics again as it recomputes.
    def run(model, call, x):
        return {
            name: one
            for name, one in step_of(model, call, x).items()
            if "running" not in name and "tracked" not in name
        }

    expect_training_as_in_pytorch(model, images(gpu_or_stand_in), run)
    assert "batch norm and relu6 before it" in fused_words()


@pytest.mark.usefixtures("without_code_generation")
def test_sizes_that_change_need_no_new_graph(gpu_or_stand_in):
    def run(model, call, x):
        results = {}
        for at, part in enumerate((x, x[:3, :, :9, :7], x[:2, :, :6])):
            with torch.compiler.set_stance("fail_on_recompile" if at else "default"):
                step = copy.deepcopy(step_of(model, call, part.contiguous()))
            results |= {f"{name} {at}": one for name, one in step.items()}
        return results

    x = torch.rand(5, 1, 12, 11, device=gpu_or_stand_in)
    expect_training_as_in_pytorch(
        small().to(gpu_or_stand_in), x, run, functools.partial(compiled, dynamic=True)
    )
    assert "statistics" in fused_words()


@pytest.mark.usefixtures("without_code_generation")
def test_a_mean_far_from_zero(gpu_or_stand_in):
    model = nn.Sequential(nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16), nn.SiLU(), nn.Conv2d(16, 8, 1))
    nn.init.constant_(model[0].bias, 1000)
    expect_training_as_in_pytorch(model.to(gpu_or_stand_in), images(gpu_or_stand_in, 8, 40))


@pytest.mark.usefixtures("without_code_generation")
def test_a_loss_scale_backs_off_at_the_same_steps(gpu_or_stand_in):
    def scales_of(compile_model):
        torch.manual_seed(0)
        model, x = small().to(gpu_or_stand_in), images(gpu_or_stand_in)
        call, optimizer = compile_model(model), torch.optim.SGD(model.parameters(), 0.01)
        scaler, scales = torch.amp.GradScaler(gpu_or_stand_in, 2.0**38, backoff_factor=2.0**-16), []
        for _ in range(4):
            optimizer.zero_grad()
            with torch.autocast(gpu_or_stand_in, torch.float16):
                loss = call(x).float().square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        assert all(one.isfinite().all() for one in model.parameters())
        return scales

    assert (
        scales_of(compiled) == scales_of(lambda model: model) == [2.0**22, 2.0**6, 2.0**6, 2.0**6]
    )


@pytest.mark.usefixtures("without_code_generation")
def test_deterministic_steps_repeat_bit_for_bit(gpu_or_stand_in, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    model, x = small().to(gpu_or_stand_in), images(gpu_or_stand_in, 16, 40)
    with torch.autocast(gpu_or_stand_in, torch.bfloat16):
        first, *later = (step_of(one, compiled(one), x) for one in map(copy.deepcopy, [model] * 3))
    torch.testing.assert_close(later, [first] * 2, rtol=0, atol=0)


@pytest.mark.usefixtures("without_code_generation")
def test_normalized_tensors_are_not_saved(gpu_or_stand_in):
    layers = [(nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()) for _ in range(4)]
    model = nn.Sequential(*(one for layer in layers for one in layer), nn.Conv2d(16, 1, 1))
    x = torch.rand(4, 16, 30, 30, device=gpu_or_stand_in)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda one: saved.append(one) or one, lambda one: one
    ):
        compiled(model.to(gpu_or_stand_in))(x)
    # The input, and each convolution's result.
    assert sum(one.numel() >= x.numel() for one in saved) == 5


@pytest.mark.usefixtures("without_code_generation")
def test_results_keep_their_strides_and_stay_apart(gpu_or_stand_in):
    def features(x, first, second):
        y = first(x)
        return y, y.clone(), y[:, 2:], y.as_strided((3, 3), (7, 2)).sin(), second(y)

    first = nn.Sequential(nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16), nn.ReLU())
    model = with_random_weights(Function(features, first, nn.Conv2d(16, 16, 3))).to(gpu_or_stand_in)
    x = torch.rand(2, 1, 9, 9, device=gpu_or_stand_in)
    results = compiled(model)(x)
    torch.testing.assert_close(results, model(x), check_stride=True)
    assert results[0].data_ptr() != results[1].data_ptr()
    assert "statistics" in fused_words()


@pytest.mark.parametrize("window", [(3, 2, 1), (2,), ((3, 2), (3, 1), (1, 0), 1, True), (2, 3)])
@pytest.mark.usefixtures("without_code_generation")
def test_max_pooling_picks_the_same_values_among_equals(gpu_or_stand_in, window):
    def pooled(x, layer):
        return F.max_pool2d(x, *window), layer(x.nan_to_num(0, 0, 0)).sum()

    x = torch.randint(3, (2, 8, 10, 7), device=gpu_or_stand_in).float()
    x[0, :, :4], x[1, :, 3:5, 2:4] = -torch.inf, torch.nan
    model = Function(pooled, nn.Conv2d(8, 8, 1)).to(gpu_or_stand_in)
    results = []
    for call in (model, compiled(model)):
        y, _ = call(own := x.clone().requires_grad_())
        y.backward(torch.arange(y.numel(), device=y.device).view(y.shape).float())
        results.append((y, own.grad))
    torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("norm", "activation", "window"),
    [
        (nn.BatchNorm2d(8), nn.ReLU(inplace=True), (3, 2, 1)),
        (nn.GroupNorm(2, 8), nn.LeakyReLU(0.2), (2,)),
        (nn.InstanceNorm2d(8, affine=True), nn.ReLU6(), (3, 1, 1)),
        (nn.BatchNorm2d(8), nn.Identity(), ((3, 2), (3, 1), (1, 0), 1, True)),
        (nn.BatchNorm2d(8), nn.SiLU(), (3, 2, 1)),
    ],
)
@pytest.mark.parametrize(
    "compiler", ["without_code_generation", pytest.param("", marks=pytest.mark.slow)]
)
def test_pooling_after_a_norm_with_scales_of_any_sign(
    gpu_or_stand_in, norm, activation, window, compiler, request
):
    if compiler:
        request.getfixturevalue(compiler)
    layers = nn.Conv2d(1, 8, 3), norm, activation, Function(lambda x: F.max_pool2d(x, *window))
    model = with_random_weights(nn.Sequential(*copy.deepcopy(layers), nn.Conv2d(8, 8, 1)))
    model[1].weight.data = torch.tensor([1.5, -1, 0, 0, 3, -4, 0.1, -0.1])
    model[1].bias.data.abs_()
    expect_training_as_in_pytorch(model.to(gpu_or_stand_in), images(gpu_or_stand_in, 3, 13))


@pytest.mark.usefixtures("without_code_generation")
def test_a_wide_result_of_a_pointwise_layer_is_computed_again(gpu_or_stand_in, monkeypatch):
    monkeypatch.setattr("faltung.torch._compiler.training.recompute._LEAST_BYTES", 0)
    layers = nn.Conv2d(8, 64, 1), nn.BatchNorm2d(64), nn.SiLU(), nn.Conv2d(64, 8, 3)
    model = with_random_weights(nn.Sequential(*layers)).to(gpu_or_stand_in)
    x = torch.rand(4, 8, 20, 20, device=gpu_or_stand_in)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda one: saved.append(one.numel()) or one, lambda one: one
    ):
        compiled(model)(x)
    assert max(saved) == x.numel()
    expect_training_as_in_pytorch(model, x)


def test_cuda_graphs(gpu):
    def run(model, call, x):
        for factor in (1, 2, 3, 4):
            model.zero_grad()
            results = step_of(model, call, x * factor)
        return results

    graphed = functools.partial(compiled, mode="reduce-overhead")
    expect_training_as_in_pytorch(small().cuda(), images("cuda"), run, graphed)


@pytest.mark.usefixtures("without_code_generation")
def test_the_loss_on_digits_is_as_near_to_pytorchs_as_that_of_another_seed(gpu_or_stand_in):
    digits = pytest.importorskip("sklearn.datasets").load_digits()
    x = torch.tensor(digits.images, dtype=torch.float32, device=gpu_or_stand_in)[:, None] / 16
    labels = torch.tensor(digits.target, device=gpu_or_stand_in)

    def losses_of(compile_model, seed):
        torch.manual_seed(seed)
        model = small().to(gpu_or_stand_in)
        call, optimizer = compile_model(model), torch.optim.Adam(model.parameters(), 0.01)
        losses = []
        for batch in torch.randint(len(x), (120, 64)):
            with torch.autocast(gpu_or_stand_in, torch.bfloat16, enabled=gpu_or_stand_in == "cuda"):
                loss = F.cross_entropy(call(x[batch]).float().mean((2, 3)), labels[batch])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return torch.tensor(losses).view(-1, 10).mean(1)

    own, peer, other = (
        losses_of(compiled, 0),
        *(losses_of(lambda one: one, seed) for seed in (0, 1)),
    )
    assert (own - peer).norm() < (other - peer).norm() / 2
    assert own[-1] < 0.2


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "resnet18",
        "efficientnet_b0",
        "convnext_atto",
        "mobilenetv3_small_050",
        "regnety_002",
        "densenet121",
        "vgg11_bn",
        "resnet50_gn",
    ],
)
@pytest.mark.usefixtures("without_code_generation")
def test_other_peoples_models(gpu_or_stand_in, name):
    model = with_random_weights(pytest.importorskip("timm").create_model(name, num_classes=10))
    x = torch.rand(4, 3, 64, 64, device=gpu_or_stand_in)
    # A ReLU that falls on the other side of 0 changes the gradients of all layers before it.
    expect_training_as_in_pytorch(model.to(gpu_or_stand_in), x, slack=0.02)
    assert fused_words() - {"", "bias"} or "convnext" in name
