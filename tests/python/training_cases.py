"""Small networks for the tests of training, and their comparison with float64."""

import copy
import random

import faltung.torch
import torch
import torch.nn.functional as F  # noqa: N812
from torch import nn

ACTIVATIONS = [
    lambda: nn.ReLU(inplace=True),
    nn.ReLU,
    nn.ReLU6,
    lambda: nn.SiLU(inplace=True),
    nn.GELU,
    lambda: nn.GELU("tanh"),
    lambda: nn.LeakyReLU(0.1, inplace=True),
    lambda: nn.LeakyReLU(-0.5),
    nn.Hardswish,
    nn.Hardsigmoid,
    nn.Sigmoid,
    nn.Identity,
    nn.Tanh,
    lambda: nn.Hardtanh(0, 1),
]


class Function(nn.Module):
    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x):
        return self.function(x, *self.parts)


def with_random_weights(model):
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if tensor.dim() == 1:
                is_positive = name.endswith("running_var")
                tensor.uniform_(0.5, 1.5) if is_positive else tensor.normal_(0.5, 0.7)
    return model


def small(momentum=0.1):
    """With a residual sum, squeeze-excite, and each kind of norm."""

    def block(x, first, second, gate, last):
        y = second(first(x))
        return last(y * gate(y.mean((2, 3), keepdim=True)).sigmoid() + x)

    def layer(norm, activation, taps=3, **settings):
        return nn.Sequential(
            nn.Conv2d(16, 16, taps, padding=taps // 2, **settings), norm, activation
        )

    return with_random_weights(
        nn.Sequential(
            nn.Conv2d(1, 16, 3, padding=1, bias=False),
            nn.BatchNorm2d(16, momentum=momentum),
            nn.ReLU(),
            Function(
                block,
                layer(nn.BatchNorm2d(16, momentum=momentum), nn.ReLU6(), 1, bias=False),
                layer(nn.GroupNorm(4, 16), nn.SiLU(), groups=16),
                nn.Conv2d(16, 16, 1),
                nn.ReLU(),
            ),
            layer(nn.InstanceNorm2d(16, affine=True), nn.LeakyReLU(0.1, inplace=True), bias=False),
            nn.Conv2d(16, 10, 3, 2),
        )
    )


def without_kinks(model):
    """Rounding moves a few values across a kink, which makes a gradient's error vary tenfold."""
    model[2], model[3].parts[0][2], model[4][2] = nn.SiLU(), nn.GELU(), nn.Sigmoid()
    model[3].parts[3] = nn.SiLU()
    return model


class RandomNetwork:
    """Each seed gives a chain of blocks that training fuses, or that come close."""

    def __init__(self, seed):
        self.pick, self.axes = random.Random(seed), 1 + seed % 3
        torch.manual_seed(seed)
        shape = [[14], [6, 8], [4, 2, 6]][self.axes - 1]
        self.input = torch.rand(1 + seed // 3 % 3, 3, *shape) * 4 - 1
        channels = self.pick.choice([8, 16, 24])
        kinds = [self.plain, self.residual, self.gated, self.joined, self.on_pixels, self.other]
        blocks = [self.pick.choice(kinds)(channels) for _ in range(self.pick.randrange(2, 4))]
        self.model = with_random_weights(nn.Sequential(self.layer(3, channels), *blocks))
        self.input.requires_grad_(seed % 2 == 0)
        for parameter in list(self.model.parameters())[1:]:
            parameter.requires_grad_(self.pick.random() < 0.85)

    def convolution(self, inputs, outputs, stride=1):
        groups = self.pick.choice([1, 1, 4, outputs]) if inputs == outputs else 1
        taps = self.pick.choice([1, 3]) if groups == 1 else 3
        kind = getattr(nn, f"Conv{self.axes}d")
        return kind(
            inputs, outputs, taps, stride, taps // 2, groups=groups, bias=self.pick.random() < 0.4
        )

    def norm(self, channels):
        kind, affine = self.pick.randrange(8), self.pick.random() < 0.8
        if kind < 2:
            return (
                nn.GroupNorm(self.pick.choice([1, 4]), channels, affine=affine)
                if kind
                else nn.Identity()
            )
        name = "InstanceNorm" if kind < 4 else "BatchNorm"
        tracks = self.pick.random() < (0.3 if kind < 4 else 0.8)
        norm = getattr(nn, f"{name}{self.axes}d")(channels, 1e-3, 0.3, affine, tracks)
        return norm.train(self.pick.random() < 0.8)

    def activation(self):
        return self.pick.choice(ACTIVATIONS)()

    def layer(self, inputs, outputs, stride=1):
        return nn.Sequential(
            self.convolution(inputs, outputs, stride), self.norm(outputs), self.activation()
        )

    def plain(self, channels):
        return nn.Sequential(self.layer(channels, 32), self.layer(32, channels))

    def residual(self, channels):
        def linear():
            return nn.Sequential(self.convolution(channels, channels), self.norm(channels))

        branch = nn.Sequential(self.layer(channels, channels), linear())
        shortcut = linear() if self.pick.random() < 0.4 else nn.Identity()
        return Function(
            lambda x, one, other, last: last(one(x) + other(x)), branch, shortcut, self.activation()
        )

    def gated(self, channels):
        def block(x, first, gate, last):
            y = first(x)
            return last(y * gate(y.mean(list(range(2, y.dim())), keepdim=True)).sigmoid())

        parts = self.layer(channels, channels), self.convolution(channels, channels)
        return Function(block, *parts, self.layer(channels, channels))

    def joined(self, channels):
        up = getattr(nn, f"ConvTranspose{self.axes}d")(
            channels, 8, 2, 2, bias=self.pick.random() < 0.5
        )
        down = nn.Sequential(self.convolution(channels, channels, 2), self.activation(), up)
        last = self.layer(channels + 8, channels)
        return Function(lambda x, inner, after: after(torch.cat([inner(x), x], 1)), down, last)

    def on_pixels(self, channels):
        def block(x, first, rest):
            return x + rest(first(x).movedim(1, -1)).movedim(-1, 1)

        linears = nn.Linear(channels, 32), self.activation(), nn.Linear(32, channels)
        rest = nn.Sequential(nn.LayerNorm(channels, 1e-3), *linears)
        if self.pick.random() < 0.7:
            rest.insert(1, Function(lambda x: x.contiguous()))
        return Function(block, self.convolution(channels, channels), rest)

    def other(self, channels):
        function = self.pick.choice(
            [
                lambda x, layer: layer(x) * x.detach(),
                lambda x, layer: layer(layer(x)),
                lambda x, layer: x + F.max_pool2d(layer(x), 3, 1, 1) if x.dim() == 4 else layer(x),
                lambda x, layer: layer(x.flatten(1).cumsum(1).view(x.shape) / 20),
                lambda x, layer: layer(x) + x.mean(),
                lambda x, layer: layer(F.pad(x, (1, 1)))[..., 1:-1],
                lambda x, layer: layer(x.clamp(min=0)) - x,
            ]
        )
        return Function(function, self.layer(channels, channels))


def step_of(model, call, x):
    """Runs one. Gives the result, the gradients and the buffers by name."""
    x = x.detach().clone().requires_grad_(x.requires_grad)
    y = call(x)
    weights = torch.linspace(-1, 2, y.numel(), device=y.device).view(y.shape)
    (y * weights.sin() + y.square() / 8).sum().backward()
    gradients = {name: one.grad for name, one in [("input", x), *model.named_parameters()]}
    return {"result": y.detach(), **gradients, **dict(model.named_buffers())}


def compiled(model, **settings):
    return torch.compile(model, backend="faltung", **settings)


def expect_training_as_in_pytorch(model, x, run=step_of, compile_model=compiled, slack=2e-5):
    """Whatever `run` gives must be about as near to float64 as in eager PyTorch."""
    models = [copy.deepcopy(model).to(dtype) for dtype in (torch.float64, x.dtype, x.dtype)]
    exact = run(models[0], models[0], x.double())
    peer = run(models[1], models[1], x)
    own = run(models[2], compile_model(models[2]), x)
    # A bias before a norm has no gradient but its rounding errors.
    typical = torch.stack(
        [one.double().norm() for one in exact.values() if one is not None]
    ).median()
    for name, wanted in exact.items():
        if wanted is None:
            assert own[name] is None, name
            continue
        assert (own[name].dtype, own[name].shape) == (peer[name].dtype, peer[name].shape), name
        error, peers_error = ((one[name].double() - wanted).norm() for one in (own, peer))
        assert error <= 4 * peers_error + slack * max(wanted.double().norm(), typical), (
            name,
            error,
            peers_error,
        )
    return own, peer


def fused_words():
    return {word for row in faltung.torch.summary().rows for word in row.fused.split(", ")}
