"""Other people's models give the same outputs and gradients under `enable`, and in blocks."""

import copy
import os

import faltung.torch
import pytest
import torch
from strategies import calls_on
from torch.utils._python_dispatch import TorchDispatchMode

pytestmark = pytest.mark.filterwarnings("ignore")

QUICK = ["test_nfnet", "test_efficientnet", "test_convnext"]
OTHERS = """
    nf_resnet26 resnet18 resnext26ts densenet121 mobilenetv3_small_050 mobilenetv4_conv_small
    tf_efficientnet_b0 regnety_002 ghostnet_050 mixnet_s repvgg_a0 convnextv2_atto
    inception_next_atto xception41
    dla34 hrnet_w18_small res2net50_14w_8s resnest14d skresnet18 eca_resnet33ts mobilevit_xxs
    edgenext_xx_small efficientvit_b0 fastvit_t8 poolformer_s12 rexnet_100 resnetblur18
    convmixer_1024_20_ks9_p14 vovnet39a tf_efficientnet_cc_b0_4e
""".split()  # noqa: SIM905


class CountConvolutions(TorchDispatchMode):
    calls = 0

    def __torch_dispatch__(self, operator, types, arguments, keywords=None):
        self.calls += operator is torch.ops.aten.convolution.default
        return operator(*arguments, **(keywords or {}))


def step(model, call, x):
    torch.manual_seed(0)
    y = torch.as_tensor(call(model, x)).as_subclass(torch.Tensor)
    weights = torch.randn(y.shape, dtype=torch.float64).to(y)
    parameters = [one for one in model.parameters() if one.requires_grad]
    found = torch.autograd.grad(y, parameters, weights, allow_unused=True)
    return y.detach(), torch.cat([one.flatten() for one in found if one is not None])


@torch.no_grad()
def assert_right_in_blocks(model, x, call):
    for norm in model.modules():
        if isinstance(norm, torch.nn.modules.batchnorm._BatchNorm):
            norm.weight.uniform_(0.5, 1)
            norm.running_mean.normal_(0, 0.1)
    x = x.as_subclass(torch.Tensor)
    exact = call(copy.deepcopy(model).double(), x.double())
    torch.compiler.reset()
    own = torch.compile(call, backend="faltung")(model, x)
    own_error, peer_error = ((one - exact).norm() / exact.norm() for one in (own, call(model, x)))
    assert own_error <= max(4 * peer_error, 1e-5)
    assert any(row.direction == "block" for row in faltung.torch.summary().rows)


def assert_like_pytorch(model, x, call=lambda model, x: model(x)):
    model = model.eval().requires_grad_()
    in_f64 = copy.deepcopy(model).double(), call, x.double()
    exact = step(*in_f64)
    with CountConvolutions() as counter:
        peer = step(model, call, x)
    engine = faltung.torch.configure(select="heuristic")
    with faltung.torch.enable():
        wide, own = step(*in_f64), step(model, call, x)
    # In f32, one ReLU that rounds to the other side moves the gradients by a thousandth.
    for part, noise in enumerate([1e-5, 3e-3]):
        wide_error, own_error, peer_error = (
            (one[part] - exact[part]).norm() / exact[part].norm() for one in (wide, own, peer)
        )
        assert wide_error < 1e-10
        assert own_error <= max(4 * peer_error, noise)
    rows = faltung.torch.summary().rows
    assert sum(row.calls for row in rows if row.direction == "forward") == 2 * counter.calls > 0
    assert calls_on(engine) == sum(row.calls for row in rows)
    if "FALTUNG_SLOW_TESTS" in os.environ:
        assert_right_in_blocks(model, x, call)


@pytest.mark.parametrize(
    "name", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in OTHERS)]
)
def test_timm(name):
    import timm

    torch.manual_seed(0)
    # With AVX2 and channels last, PyTorch's own filter gradient of RepVGG corrupts the heap.
    has_channels_last = len(name) % 2 and name != "repvgg_a0"
    layout = torch.channels_last if has_channels_last else torch.contiguous_format
    model = timm.create_model(name, num_classes=10).to(memory_format=layout)
    assert_like_pytorch(model, torch.rand(2, 3, 64, 64).to(memory_format=layout))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("microsoft/resnet-50", (1, 3, 96, 96)),
        ("facebook/wav2vec2-base-960h", (1, 8000)),
        ("openai/whisper-tiny", (1, 80, 3000)),
    ],
)
def test_hugging_face(name, shape):
    import transformers

    model = transformers.AutoModel.from_pretrained(name)
    part = model.encoder if "whisper" in name else model
    torch.manual_seed(0)
    assert_like_pytorch(part, torch.rand(shape), lambda model, x: model(x).last_hidden_state)


@pytest.mark.slow
def test_monai_on_its_own_tensors(monkeypatch):
    # MONAI 1.6 decorates with these as it is imported, and PyTorch 2.16 has removed them.
    for name in ("interface", "script"):
        if not hasattr(torch.jit, name):
            monkeypatch.setattr(torch.jit, name, lambda given: given, raising=False)
    from monai.data import MetaTensor
    from monai.networks.nets import UNet

    torch.manual_seed(0)
    model = UNet(3, 1, 2, channels=(8, 16, 32), strides=(2, 2), num_res_units=2)
    assert_like_pytorch(model, MetaTensor(torch.rand(1, 1, 24, 24, 24)))


@pytest.mark.slow
def test_a_vae_of_diffusers():
    from diffusers import AutoencoderKL

    torch.manual_seed(0)
    blocks = {
        "down_block_types": ["DownEncoderBlock2D"] * 2,
        "up_block_types": ["UpDecoderBlock2D"] * 2,
    }
    model = AutoencoderKL(block_out_channels=[32, 64], **blocks)
    assert_like_pytorch(model, torch.rand(1, 3, 32, 32), lambda model, x: model(x).sample)
