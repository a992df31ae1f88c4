"""Random layers, on small integers, held against PyTorch in float64 on the CPU."""

from dataclasses import dataclass

import faltung
import torch
import torch.nn.functional as functional
from hypothesis import strategies as st
from strategies import check_examples, whole_tensor


@dataclass
class Layer:
    batch: int
    groups: int
    inputs: int
    outputs: int
    taps: list
    stride: list
    dilation: list
    padding: list
    slack: list
    flip: bool
    data_format: str
    filter_format: str
    memory_order: list

    def __post_init__(self):
        self.space = list(range(2, 2 + len(self.taps)))
        names = ("groups", "stride", "dilation", "padding", "flip", "data_format", "filter_format")
        self.keywords = {name: getattr(self, name) for name in names}
        self.data_axes = (
            [0, 1, *self.space] if self.data_format == "channels_first" else [0, *self.space, 1]
        )
        self.filter_axes = {
            "oihw": [0, 1, *self.space],
            "ohwi": [0, *self.space, 1],
            "hwio": [*self.space, 1, 0],
        }[self.filter_format]

    def operands(self):
        image = [
            max((taps - 1) * dilation + 1 - sum(padding), 1) + slack
            for taps, dilation, padding, slack in zip(
                self.taps, self.dilation, self.padding, self.slack, strict=True
            )
        ]
        x = whole_tensor(self.batch, self.groups * self.inputs, *image)
        w = whole_tensor(self.groups * self.outputs, self.inputs, *self.taps)
        return [tensor.requires_grad_() for tensor in (x, w, whole_tensor(len(w)))]

    def convolve(self, x, w, bias):
        padded = functional.pad(x, [side for sides in reversed(self.padding) for side in sides])
        convolve = getattr(functional, f"conv{len(self.taps)}d")
        return convolve(
            padded,
            w.flip(self.space) if self.flip else w,
            bias,
            self.stride,
            0,
            self.dilation,
            self.groups,
        )

    def scattered(self, tensor, axes, device):
        """In the caller's order of axes, and in any order in memory."""
        ordered = tensor.detach().permute(axes)
        return torch.empty_permuted(ordered.shape, self.memory_order, device=device).copy_(ordered)


@st.composite
def layers(draw):
    axes = draw(st.integers(1, 3))

    def per_axis(values):
        return draw(st.lists(values, min_size=axes, max_size=axes))

    few = st.integers(1, 3)
    return Layer(
        *(draw(few) for _ in range(4)),
        *(per_axis(few) for _ in range(3)),
        per_axis(st.tuples(st.integers(0, 2), st.integers(0, 2))),
        per_axis(st.integers(0, 4)),
        draw(st.booleans()),
        draw(st.sampled_from(["channels_first", "channels_last"])),
        draw(st.sampled_from(["oihw", "ohwi", "hwio"])),
        draw(st.permutations(range(axes + 2))),
    )


def assert_same(actual, expected):
    torch.testing.assert_close(actual.cpu().double(), expected.detach(), rtol=0, atol=1e-3)


def test_every_pass(device):
    check_examples(check_every_pass, layers(), device)


def check_every_pass(device, layer):
    x, w, bias = layer.operands()
    y = layer.convolve(x, w, bias)
    dy = whole_tensor(*y.shape)
    dx, dw, db = torch.autograd.grad(y, (x, w, bias), dy)
    y, dx, dw = (
        y.permute(layer.data_axes),
        dx.permute(layer.data_axes),
        dw.permute(layer.filter_axes),
    )
    x, dy = (layer.scattered(tensor, layer.data_axes, device) for tensor in (x, dy))
    w = layer.scattered(w, layer.filter_axes, device)
    bias = bias.detach().to(device, torch.float32)
    keywords = {
        **layer.keywords,
        "engine": faltung.default_engine().with_selection(select="heuristic"),
    }

    assert_same(faltung.forward(x, w, bias, **keywords), y)
    assert_same(faltung.backward_data(dy, w, x.shape, **keywords), dx)
    assert_same(faltung.backward_filter(x, dy, w.shape, **keywords), dw)
    for actual, expected in zip(faltung.backward(x, w, dy, **keywords), (dx, dw, db), strict=True):
        assert_same(actual, expected)


def test_transposed(device):
    check_examples(check_transposed, layers(), device)


def check_transposed(device, layer):
    _, w, _ = layer.operands()
    x = whole_tensor(layer.batch, len(w), *(5 + slack for slack in layer.slack))
    bias = whole_tensor(layer.groups * layer.inputs)
    extra = [slack % stride for slack, stride in zip(layer.slack, layer.stride, strict=True)]
    transposed = getattr(functional, f"conv_transpose{len(layer.taps)}d")
    uncropped = transposed(
        x,
        w.flip(layer.space) if layer.flip else w,
        bias,
        layer.stride,
        0,
        extra,
        layer.groups,
        layer.dilation,
    )
    y = functional.pad(uncropped, [-side for sides in reversed(layer.padding) for side in sides])

    x = layer.scattered(x, layer.data_axes, device)
    w = layer.scattered(w, layer.filter_axes, device)
    engine = faltung.default_engine().with_selection(select="heuristic")
    actual = faltung.transposed(
        x, w, bias.to(device, torch.float32), extra, engine=engine, **layer.keywords
    )
    assert_same(actual, y.permute(layer.data_axes))
