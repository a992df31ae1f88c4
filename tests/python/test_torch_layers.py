import copy
import sys

import faltung.torch
import pytest
import torch
from torch import nn


@pytest.fixture
def model():
    return nn.Sequential(
        nn.Conv2d(3, 4, 3, padding=1, bias=False),
        nn.BatchNorm2d(4),
        nn.Dropout(),
        nn.ConvTranspose2d(4, 2, 2, stride=2),
    )


def passes_and_names(lines):
    return [(line.split()[0], line.split()[-1]) for line in lines]


def test_inference_gives_the_forward_passes(model):
    assert faltung.torch.layers(model.eval(), torch.ones(2, 3, 5, 5)) == [
        "forward x=2x3x5x5 w=4x3x3x3 pad=1 name=0",
        "backward_data x=2x2x10x10 w=4x2x2x2 stride=2 bias=1 name=3",
    ]


def test_training_adds_the_gradients_that_are_needed(model):
    lines = passes_and_names(faltung.torch.layers(model, torch.ones(2, 3, 5, 5)))
    assert {
        ("forward", "name=3"),
        ("backward_filter", "name=3"),
        ("backward_filter", "name=0"),
    } < set(lines)
    assert ("backward_data", "name=0") not in lines


def test_the_model_and_the_random_state_stay_as_they_were(model, torch_engine):
    x = torch.randn(2, 3, 5, 5, requires_grad=True)
    state, seed = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    faltung.torch.layers(model, x)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), seed)
    assert all(one.grad is None for one in (x, *model.parameters()))
    assert type(model[0]) is nn.Conv2d
    assert torch_engine.statistics().tunings == 0


def test_a_model_that_fails_is_restored(model):
    with pytest.raises(RuntimeError, match="channels"):
        faltung.torch.layers(model, torch.ones(2, 9, 5, 5))
    assert type(model[0]) is nn.Conv2d


@pytest.mark.usefixtures("one_thread")
def test_after_tuning_the_list_a_step_tunes_nothing(model, device, run, tmp_path):
    model = model.to(device, memory_format=torch.channels_last)
    x = torch.randn(2, 3, 5, 5, device=device)
    (tmp_path / "layers.txt").write_text("\n".join(faltung.torch.layers(model, x)))
    run(sys.executable, "-m", "faltung", "tune", "layers.txt", "--store=store", "--device", device)
    engine = faltung.torch.configure(store=str(tmp_path / "store"))
    faltung.torch.accelerate(model)(x).square().sum().backward()
    assert engine.statistics().store_hits >= 5
    assert engine.statistics().tunings == 0
