"""Random graphs of what backend="faltung" fuses, and of what comes close, against float64."""

import random

import faltung.torch
import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from faltung.torch._compiler import _fuse, filters, memory, operator
from torch.fx.experimental.proxy_tensor import make_fx

UNARY = [
    torch.relu,
    F.relu6,
    F.silu,
    F.gelu,
    F.hardswish,
    F.hardsigmoid,
    torch.sigmoid,
    torch.tanh,
    torch.clone,
    lambda x: F.gelu(x, approximate="tanh"),
    lambda x: F.leaky_relu(x, 0.2),
    lambda x: F.leaky_relu(x, 3),
    lambda x: F.hardtanh(x, 0, 1),
    lambda x: x.clamp(min=0),
    lambda x: x * x.sigmoid(),
    lambda x: x / 2,
    lambda x: 1 - x,
    lambda x: x - 0.5,
    lambda x: x * 0,
    lambda x: x + x,
    lambda x: x.flatten(1).view(x.shape),
    lambda x: F.pad(x, (2, 1)),
    lambda x: F.pad(x, (1, 0), value=1),
    lambda x: F.interpolate(x, scale_factor=2) if x.numel() < 2000 else x,
]
BEFORE_A_CONVOLUTION = [
    lambda x: F.interpolate(x, scale_factor=2),
    lambda x: F.interpolate(x, size=[3 * size for size in x.shape[2:]], mode="nearest-exact"),
    lambda x: F.pad(F.interpolate(x, scale_factor=2), (0, 1)),
    lambda x: F.pad(x, [1, 1] * (x.dim() - 2), "replicate"),
    lambda x: F.pad(x, [1, 0] * (x.dim() - 2), "circular"),
    lambda x: torch.cat([x, x.tanh()], 1),
    lambda x: torch.cat([x[:, :, -1:].clone(), F.silu(x)], 2),
    lambda x: F.layer_norm(x.movedim(1, -1), x.shape[1:2]).movedim(-1, 1),
    lambda x: F.silu(F.normalize(x, dim=1)),
    lambda x: F.pad(x, [1, 0] * (x.dim() - 2), "reflect") if min(x.shape[2:]) > 1 else x,
    lambda x: F.pad(F.interpolate(x, scale_factor=2), [1, 2] * (x.dim() - 2), "circular"),
    lambda x: F.pad(torch.cat([x[:, :, -2:].clone(), x], 2), (1, 1)),
    lambda x: torch.cat([torch.cat([x[:, :, 0].unsqueeze(2), x[:, :, -1:].clone()], 2), x], 2),
    lambda x: torch.cat([x, x], 1),
]
PIXEL_NORMS = [
    lambda x, w, b: F.normalize(x, dim=1) * 3 * w + 0.0,
    lambda x, w, b: b + x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + 1e-3) * w,
    lambda x, w, b: (x * w) * torch.rsqrt((x * x).mean(1, keepdim=True) + 1e-3),
    lambda x, w, b: x / (x.pow(2).mean(-1, keepdim=True) + 1).sqrt() * w * w,
    lambda x, w, b: F.rms_norm(x.movedim(1, -1), x.shape[1:2], w.flatten(), 1e-3).movedim(-1, 1),
    lambda x, w, b: (
        F.layer_norm(x.transpose(1, -1), x.shape[1:2], w.flatten(), b.flatten(), 0.1)
        .transpose(1, -1)
        .mul(2)
    ),
    lambda x, w, b: (
        (x - (u := x.mean(1, keepdim=True)))
        / ((x - u).pow(2).mean(1, keepdim=True) + 0.1).sqrt()
        * w
        + b
    ),
]
BINARY = [torch.add, torch.add, torch.sub, torch.mul, lambda a, b: torch.add(a, b, alpha=2)]


def run_graph(seed, x, weight):
    """`weight(*shape)` gives each next weight. Returns some of the values."""
    pick, values, axes = random.Random(seed), [x], x.dim() - 2
    # Such a graph is one long chain with many branches, whose values share memory.
    is_one_chain = seed % 2 == 1

    def convolve(x, channels=None, keeps_size=False):
        groups = pick.choice([1, 1, 1, 2, x.shape[1]]) if channels is None else 1
        groups = groups if x.shape[1] % groups == 0 else 1
        channels = channels or (x.shape[1] if groups > 1 else pick.choice([3, 8, 8, 16, 20]))
        taps = pick.choice([1, 3])
        stride = 1 if keeps_size else pick.choice([1, 1, 1, 2])
        transposed = pick.random() < 0.2 and x.numel() < 3000
        sides = (x.shape[1], channels // groups) if transposed else (channels, x.shape[1] // groups)
        w = (
            weight(*sides, *[taps] * axes)
            if is_one_chain or pick.random() < 0.9
            else weight(*sides, *[taps] * axes).tanh()
        )
        bias = weight(channels) if pick.random() < 0.6 else None
        extra = pick.randrange(stride) * transposed
        geometry = [stride] * axes, [taps // 2] * axes, [1] * axes, transposed, [extra] * axes
        return torch.convolution(x, w, bias, *geometry, groups)

    def normalize(x):
        channels = x.shape[1]
        affine = [weight(channels), weight(channels)] if pick.random() < 0.7 else [None] * 2
        if pick.random() < 0.4:
            y = F.instance_norm(x, None, None, *affine)
            return y.relu_() if channels == 16 else y
        return F.group_norm(x, pick.choice([1, 2 - channels % 2]), *affine)

    def on_pixels(x):
        pixels = F.layer_norm(x.movedim(1, -1), x.shape[1:2])
        for width in (16, x.shape[1]):
            pixels = F.linear(pixels.contiguous(), weight(width, pixels.shape[-1]), weight(width))
            pixels = pick.choice(UNARY[:9])(pixels)
        return x + pixels.movedim(-1, 1) * weight(x.shape[1], *[1] * axes)

    def step(x):
        channels = x.shape[1]
        kind = pick.choice([0, 0, 6, 7, 7, 7, 12, 14, 18]) if is_one_chain else pick.randrange(20)
        if kind > 17:
            x = convolve(x) if pick.random() < 0.5 else x
            y = pick.choice(PIXEL_NORMS)(x, *(weight(x.shape[1], *[1] * axes) for _ in range(2)))
            return convolve(pick.choice(UNARY[:5])(y))
        if kind == 17:
            return on_pixels(x)
        # The variance of a few values would magnify their errors.
        if kind in (12, 13) and x[0, 0].numel() > 8:
            return convolve(pick.choice(UNARY[:5])(normalize(x))) if kind == 12 else normalize(x)
        if kind > 13 and x.numel() < 1500:
            return convolve(pick.choice(BEFORE_A_CONVOLUTION)(x))
        if kind < 4:
            return convolve(x) if kind < 2 else pick.choice(UNARY)(convolve(x))
        if kind == 4:
            affine = [weight(channels), weight(channels)] if pick.random() < 0.7 else [None] * 2
            return F.batch_norm(x, weight(channels), weight(channels).abs() + 0.5, *affine)
        if kind == 5:
            shape = pick.choice(
                [[channels, *[1] * axes], [1, channels, *[1] * axes], [], x.shape[-1:]]
            )
            return pick.choice(BINARY)(*pick.sample([x, weight(*shape)], 2))
        if kind == 6:
            return (
                x
                * convolve(x.mean(list(range(2, x.dim())), keepdim=True), channels, True).sigmoid()
            )
        if kind < 9:
            other = pick.choice([one for one in values if one.shape[2:] == x.shape[2:]])
            combine = torch.add if is_one_chain else pick.choice(BINARY)
            total = combine(*pick.sample([convolve(x, other.shape[1], True), other], 2))
            return (total - other.tanh()) / 2 if pick.random() < 0.2 else total
        return pick.choice(UNARY)(x)

    values.append(convolve(x))
    for _ in range(pick.randrange(4, 16)):
        values.append(step(values[-1] if pick.random() < 0.75 else pick.choice(values)))
    return [values[-1], *pick.sample(values[1:-1], pick.choice([0, 0, 1, 2]))]


def make_case(seed):
    torch.manual_seed(seed)
    axes = 1 + seed % 3
    x = (
        torch.rand(1 + seed // 2 % 4, 8 if seed % 5 else 3, *[[11], [5, 6], [3, 2, 4]][axes - 1])
        * 4
        - 1
    )
    weights = []

    def new_weight(*shape):
        weights.append(
            torch.randn(shape) / (1 + 2 * (len(shape) == axes + 2 and shape[0] > 1) * axes)
        )
        return weights[-1]

    run_graph(seed, x, new_weight)

    def model(x, *weights):
        given = iter(weights)
        return run_graph(seed, x, lambda *_: next(given))

    return model, [x.movedim(1, -1).contiguous().movedim(-1, 1) if seed % 7 == 0 else x, *weights]


def expect_right(results, model, inputs):
    exact = model(*(one.double() for one in inputs))
    for result, own, expected in zip(results, model(*inputs), exact, strict=True):
        assert result.shape == expected.shape
        assert (result - expected).norm() <= 4 * (own - expected).norm() + 2e-6 * expected.norm()


def fused_in_rewritten_graphs(seeds, monkeypatch, device="cpu"):
    """Holds them against float64, and gives the summary's words for what they have fused."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    engine = faltung.torch.configure(select="heuristic")
    aten = torch.ops.aten
    for seed in seeds:
        # With little room, the batch goes in slices.
        monkeypatch.setattr(memory, "_BYTES_PER_THREAD", 1 << (7 + seed % 5))
        monkeypatch.setattr(filters, "_SPARE_BYTES", 256 * (seed % 8))
        model, inputs = make_case(seed)
        inputs = [one.to(device) for one in inputs]
        graph = make_fx(torch.func.functionalize(model), tracing_mode="fake")(*inputs)
        _fuse(graph, False)
        assert not graph.graph.find_nodes(op="call_function", target=aten.convolution.default)
        for norm in (aten.native_group_norm.default, aten.cudnn_batch_norm.default):
            for node in graph.graph.find_nodes(op="call_function", target=norm):
                node.target, node.args = norm_of_any_strides, (norm, *node.args)
        graph.recompile()
        for _ in range(2):
            expect_right(operator.with_arguments(inputs, graph, *inputs), model, inputs)
    return {word for row in engine._layers.summary().rows for word in row.fused.split(", ")}


def norm_of_any_strides(norm, x, *rest):
    """As Inductor's decomposition of it is."""
    return norm(x.contiguous(), *rest)


@pytest.mark.parametrize(
    "seeds", [range(32), pytest.param(range(1000, 1120), marks=pytest.mark.slow)]
)
@torch.no_grad()
def test_rewritten_graphs(seeds, monkeypatch):
    fused = fused_in_rewritten_graphs(seeds, monkeypatch)
    assert fused >= {"batch norm", "residual", "second residual", "upsampling", "join of time"}


@pytest.mark.parametrize(
    "seeds", [range(32, 52), pytest.param(range(2000, 2120), marks=pytest.mark.slow)]
)
@torch.no_grad()
def test_graphs_rewritten_for_a_gpu(seeds, gpu_or_stand_in, monkeypatch):
    fused = fused_in_rewritten_graphs(seeds, monkeypatch, gpu_or_stand_in)
    assert fused >= {"residual", "upsampling", "second residual"}


@pytest.mark.parametrize(
    "seed", [2, *(pytest.param(one, marks=pytest.mark.slow) for one in range(3, 40))]
)
@torch.no_grad()
def test_compiled_graphs(seed):
    torch.compiler.reset()
    model, inputs = make_case(seed)
    graph = make_fx(model)(*inputs)
    results = torch.compile(graph, backend="faltung", fullgraph=True)(*inputs)
    expect_right(results, model, inputs)
