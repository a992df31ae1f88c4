import copy
import pickle

import faltung.torch
import pytest
import torch
from strategies import calls_on
from torch import nn
from torch.nn.utils import parametrizations, parametrize


class Doubled(nn.Conv2d):
    def forward(self, x):
        return 2 * super().forward(x)


class Centred(nn.Conv2d):
    def _conv_forward(self, x, weight, bias):
        return super()._conv_forward(x, weight - weight.mean(), bias)


class Shifted(nn.ConvTranspose2d):
    def forward(self, x):
        return super().forward(x) + 1


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.taps = nn.Parameter(torch.randn(4, 1, 3))

    def forward(self, x):
        return nn.functional.conv1d(x, self.taps.softmax(-1), groups=4)


MODULES = {
    "functional": (1, Functional),
    "1d": (1, lambda: nn.Conv1d(4, 6, 4, padding="same", padding_mode="circular")),
    "reflect": (2, lambda: nn.Conv2d(4, 6, 3, 2, (1, 2), groups=2, padding_mode="reflect")),
    "3d": (3, lambda: nn.Conv3d(4, 2, 2, padding=1, bias=False, padding_mode="replicate")),
    "transposed-1d": (1, lambda: nn.ConvTranspose1d(4, 6, 3, 2, 1, 1, groups=2)),
    "transposed-3d": (3, lambda: nn.ConvTranspose3d(4, 2, 2, dilation=2, output_padding=1)),
    "own-forward": (2, lambda: Doubled(4, 6, 3)),
    "own-conv-forward": (2, lambda: Centred(4, 6, 3)),
    "own-transposed": (2, lambda: Shifted(4, 6, 3)),
}


def assert_runs_on(engine, model, x, expected, calls=1):
    before = calls_on(engine)
    torch.testing.assert_close(model(x), expected)
    assert calls_on(engine) == before + calls


@pytest.mark.parametrize("name", MODULES)
def test_a_model_is_converted_copied_and_restored(device, torch_engine, name):
    axes, make = MODULES[name]
    model = nn.Sequential(make(), nn.Tanh()).to(device, torch.float64)
    x = torch.randn(2, 4, *[5] * axes, device=device, dtype=torch.float64)
    expected, kind, text = model(x), type(model[0]), repr(model)
    parameters = dict(model.named_parameters())

    assert faltung.torch.accelerate(faltung.torch.accelerate(model)) is model
    assert type(model[0]) is kind
    assert repr(model) == text
    assert all(model.get_parameter(key) is parameters[key] for key in model.state_dict())
    for converted in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_runs_on(torch_engine, converted, x, expected)

    assert type(faltung.torch.restore(model)[0]) is kind
    assert_runs_on(torch_engine, model, x, expected, calls=0)


def test_a_model_that_was_saved_with_converted_classes(torch_engine):
    class Saved:
        def __reduce__(self):
            return faltung.torch._modules.unpickle, (nn.Conv1d,), plain.__dict__

    plain, x = nn.Conv1d(1, 1, 1), torch.ones(1, 1, 3)
    saved = pickle.dumps(Saved(), protocol=2)
    assert b"cfaltung.torch._modules\nunpickle\n" in saved
    assert_runs_on(torch_engine, pickle.loads(saved), x, plain(x))


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_twin_stays_on_pytorch_in_both_directions(device, torch_engine, order, dtype):
    plain = nn.Conv2d(2, 2, 3).to(device)
    models = [plain, faltung.torch.accelerate(copy.deepcopy(plain))][::order]
    x = torch.randn(1, 2, 4, 4, device=device)
    with torch.autocast(device, dtype, dtype != torch.float32):
        losses = [model(x).sum() for model in models][::order]
    assert calls_on(torch_engine) == 1
    losses[0].backward()
    assert calls_on(torch_engine) == 1
    losses[1].backward()
    assert calls_on(torch_engine) == 2


def test_a_part_can_be_called_or_restored_alone(torch_engine):
    model, x = nn.Sequential(nn.Conv1d(1, 1, 1), nn.Conv1d(1, 1, 1)), torch.ones(1, 1, 3)
    first, both = model[0](x), model(x)
    faltung.torch.restore(faltung.torch.accelerate(model)[1])
    assert_runs_on(torch_engine, model[0], x, first)
    assert_runs_on(torch_engine, model, x, both)


def test_hooks_and_output_size(torch_engine):
    module, x = nn.ConvTranspose2d(2, 2, 3, 2), torch.randn(2, 4, 4)
    module.register_forward_hook(lambda module, inputs, y: -y)
    expected = module(x, output_size=(10, 9))
    faltung.torch.accelerate(module)
    assert_runs_on(torch_engine, lambda x: module(x, output_size=(10, 9)), x, expected)


def test_a_lazy_module_stays_converted(torch_engine):
    module, x = faltung.torch.accelerate(nn.LazyConv2d(3, 2)), torch.randn(1, 2, 4, 4)
    module(x)
    assert_runs_on(torch_engine, module, x, torch.conv2d(x, module.weight, module.bias))
    assert type(faltung.torch.restore(module)) is nn.Conv2d


@pytest.mark.parametrize("order", [1, -1])
def test_a_parametrization_comes_and_goes(torch_engine, order):
    module, x = nn.Conv1d(2, 3, 2), torch.randn(1, 2, 4)
    expected = module(x)
    for change in [parametrizations.weight_norm, faltung.torch.accelerate][::order]:
        change(module)
    assert_runs_on(torch_engine, module, x, expected)
    assert_runs_on(torch_engine, faltung.torch.restore(copy.deepcopy(module)), x, expected, calls=0)
    parametrize.remove_parametrizations(module, "weight")
    assert_runs_on(torch_engine, module, x, expected)


def test_what_is_no_module_is_refused():
    with pytest.raises(TypeError, match="the model is a dict"):
        faltung.torch.accelerate({})
