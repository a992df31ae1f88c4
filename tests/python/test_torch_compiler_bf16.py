"""Inference in bf16 on a CPU. The kernels run on any, whether or not they would gain there."""

import faltung.torch
import pytest
import timm
import torch
from faltung.torch._compiler.devices import TRAITS
from test_torch_compiler_gpu import (
    Decoder,
    InvertedBottleneck,
    compiled,
    expect_as_near_as_pytorch,
    expect_no_shared_error,
)


@pytest.fixture(autouse=True)
def with_bf16(monkeypatch, without_inductor):
    monkeypatch.setitem(TRAITS, "cpu", TRAITS["cpu"]._replace(inference_types=(torch.bfloat16,)))
    torch.compiler.reset()
    torch.manual_seed(0)
    faltung.torch.configure(select="heuristic")


def blocks():
    return [row for row in faltung.torch.summary().rows if row.direction == "block"]


@torch.no_grad()
@pytest.mark.parametrize(("kind", "channels"), [(Decoder, 4), (InvertedBottleneck, 16)])
def test_blocks_follow_their_weights(kind, channels):
    model = kind().eval().bfloat16()
    x = torch.rand(2, channels, 12, 10, dtype=torch.bfloat16)
    fast = compiled(model)
    for _ in range(3):
        expect_as_near_as_pytorch(fast(x), model, x)
        next(model.parameters()).data[3].neg_()
    assert blocks()
    assert not faltung.torch.summary().unfused


@torch.no_grad()
def test_one_model_with_and_without_autocast():
    model = Decoder().eval()
    x = torch.rand(2, 4, 12, 10)
    fast = compiled(model)
    for casts in (True, False, True, False):
        with torch.autocast("cpu", torch.bfloat16, casts):
            result = fast(x)
            if casts:
                expect_as_near_as_pytorch(result, model, x)
            else:
                torch.testing.assert_close(result, model(x), rtol=1e-4, atol=1e-4)
    assert len(blocks()) == 12


@torch.no_grad()
def test_a_classifier_runs_on_indirect():
    model = timm.create_model("test_efficientnet").eval().bfloat16()
    x = torch.rand(1, 3, 64, 64, dtype=torch.bfloat16)
    expect_as_near_as_pytorch(compiled(model)(x), model, x)
    assert any(row.pick == "indirect" for row in blocks())


@torch.no_grad()
@pytest.mark.parametrize("groups", [1, 32])
@pytest.mark.parametrize("casts", [False, True])
def test_a_folded_norm_adds_no_error_that_all_pixels_share(groups, casts):
    expect_no_shared_error("cpu", groups, casts)
