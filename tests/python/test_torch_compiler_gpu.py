"""backend="faltung" on a GPU. Where a test allows it, a CPU with the same blocks stands in."""

import copy
import weakref

import faltung.torch
import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from faltung.torch._compiler import frozen, stateless
from faltung.torch._compiler.operator import problems_so_far
from timm.models._efficientnet_blocks import InvertedResidual, SqueezeExcite
from torch import nn

ON_HOST = [torch.profiler.ProfilerActivity.CPU]


@pytest.fixture(autouse=True)
def fresh_compiler(monkeypatch):
    # cuDNN would use TF32 on some layers only, and so be nearer to float64 by chance.
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.compiler.reset()
    torch.manual_seed(0)
    faltung.torch.configure(select="heuristic")
    with torch.no_grad():
        yield


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(4, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU6())
        self.residual = nn.Sequential(
            nn.GroupNorm(4, 32), nn.SiLU(), nn.Dropout(), nn.Conv2d(32, 32, 3, padding=1)
        )
        self.up = nn.Sequential(nn.Upsample(scale_factor=2), nn.Conv2d(32, 16, 3, padding=1))
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(16, 16, 1), nn.Sigmoid())
        self.dilated = nn.Sequential(nn.LeakyReLU(0.1), nn.Conv2d(16, 16, 3, 1, 2, 2))
        self.head = nn.Sequential(nn.InstanceNorm2d(16, affine=True), nn.Conv2d(16, 3, 1))
        for name, tensor in self.state_dict().items():
            if tensor.dim() == 1 and name.endswith(("weight", "running_var")):
                tensor.uniform_(0.5, 2)

    def forward(self, x):
        x = self.stem(x)
        x = self.up((x + self.residual(x)) / 1.0)
        x = x * self.gate(x)
        return self.head(x + self.dilated(x))


def compiled(model, **settings):
    return torch.compile(model, backend="faltung", fullgraph=True, **settings)


def expect_as_near_as_pytorch(result, model, x):
    exact = copy.deepcopy(model).double()(x.double())
    own = model(x)
    assert (result.dtype, result.stride()) == (own.dtype, own.stride())
    assert (result - exact).norm() <= 1.1 * (own - exact).norm() + 2e-6 * exact.norm()


def expect_no_shared_error(device, groups, casts, **settings):
    norm = nn.BatchNorm2d(32)
    for values in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        values.uniform_(0.5, 2)
    model = nn.Sequential(nn.Conv2d(32, 32, 3, groups=groups, bias=False), norm).eval().to(device)
    x = torch.randn(1, 32, 64, 64).to(device, torch.bfloat16, memory_format=torch.channels_last)
    # A model that was saved in bf16 loses nothing in PyTorch's casts.
    model, x = (model.bfloat16().float(), x.float()) if casts else (model.bfloat16(), x)
    exact = copy.deepcopy(model).double()(x.double())
    with torch.autocast(device, torch.bfloat16, casts):
        error, pytorchs = compiled(model, **settings)(x) - exact, model(x) - exact
    assert error.norm() <= pytorchs.norm()
    # A bias in bf16 would leave about half of the error in each channel's mean.
    assert error.mean((2, 3)).std() < 0.1 * error.std()


def fused():
    summary = faltung.torch.summary()
    assert not summary.unfused
    return {row.name: row.fused for row in summary.rows if row.direction == "block"}


@pytest.mark.usefixtures("without_inductor")
@pytest.mark.parametrize("kind", ["bfloat16", "float16", "float32", "autocast"])
def test_a_decoder_is_no_further_from_float64_than_in_pytorch(gpu_or_stand_in, kind):
    dtype = getattr(torch, kind.replace("autocast", "float32"))
    model = Decoder().eval().to(gpu_or_stand_in, dtype)
    x = torch.rand(2, 4, 12, 10, device=gpu_or_stand_in, dtype=dtype)
    fast = compiled(model)
    with torch.autocast(gpu_or_stand_in, torch.bfloat16, kind == "autocast"):
        for _ in range(2):
            expect_as_near_as_pytorch(fast(x), model, x)
            model.stem[1].running_mean.data += 0.25
            model.up[1].weight.data[3].neg_()
    assert fused() == {
        "stem.0": "bias, batch norm, relu6",
        "residual.3": "group norm and silu before it, bias, residual",
        "up.1": "upsampling, bias",
        "gate.1": "bias, sigmoid",
        "dilated.1": "leaky_relu before it, bias, residual",
        "head.1": "instance norm before it, bias",
    }


@pytest.mark.usefixtures("without_inductor")
@pytest.mark.parametrize("groups", [1, 32])
@pytest.mark.parametrize("casts", [False, True])
@pytest.mark.parametrize("freezes", [False, True])
def test_a_folded_norm_adds_no_error_that_all_pixels_share(gpu_or_stand_in, groups, casts, freezes):
    expect_no_shared_error(gpu_or_stand_in, groups, casts, options={"freezing": freezes})


@pytest.mark.usefixtures("without_inductor")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_cudnn_sees_what_the_same_call_has_folded(gpu, dtype):
    faltung.torch.configure(select="heuristic", algorithm="cudnn")
    model = nn.Sequential(nn.Conv2d(256, 256, 3, bias=False), nn.BatchNorm2d(256), nn.ReLU())
    model = model.eval().to("cuda", dtype, memory_format=torch.channels_last)
    x = torch.rand(4, 256, 9, 9).to("cuda", dtype, memory_format=torch.channels_last)
    fast = compiled(model)
    for _ in range(4):
        model[1].running_var.uniform_(0.1, 4)
        # Both kernels are queued by the time that this ends.
        torch.cuda._sleep(10_000_000)
        expect_as_near_as_pytorch(fast(x), model, x)


@pytest.mark.parametrize("kind", ["bfloat16", "autocast", "cuda graphs"])
def test_frozen_filters_are_folded_once_and_after_a_change(
    gpu_or_stand_in, kind, monkeypatch, request
):
    if kind != "cuda graphs":
        request.getfixturevalue("without_inductor")
    folded, fold = [], frozen.fold_into

    def watched(step, weights, w, bias):
        folded.append(weakref.ref(w))
        fold(step, weights, w, bias)

    monkeypatch.setattr(frozen, "fold_into", watched)
    dtype = torch.float32 if kind == "autocast" else torch.bfloat16
    models = [Decoder().eval().to(gpu_or_stand_in, dtype) for _ in range(2)]
    x = torch.rand(2, 4, 12, 10, device=gpu_or_stand_in, dtype=dtype)
    options = {"freezing": True, "triton.cudagraphs": kind == "cuda graphs"}

    def folds_of_a_call(model):
        before = len(folded)
        with torch.autocast(gpu_or_stand_in, torch.bfloat16, kind == "autocast"):
            expect_as_near_as_pytorch(compiled(model, options=options)(x), model, x)
        return len(folded) - before

    # Under autocast all but the upsampling have casts to fold.
    layers = 5 if kind == "autocast" else 1
    assert [folds_of_a_call(one) for one in models * 3] == [layers] * 2 + [0] * 4
    models[0].load_state_dict(Decoder().state_dict())
    assert [folds_of_a_call(one) for one in models * 2] == [layers, 0, 0, 0]
    models[1].stem[1].running_var = models[1].stem[1].running_var * 3
    assert folds_of_a_call(models[1]) == layers
    assert folded[layers]() is None
    assert folded[0]() is not None


@pytest.mark.usefixtures("without_inductor")
def test_freezing_follows_a_scale_that_is_passed_in(gpu_or_stand_in):
    layer = nn.Conv2d(3, 8, 3, device=gpu_or_stand_in)
    fast = compiled(lambda x, scale: layer(x) * scale, options={"freezing": True})
    x, scale = (torch.rand(one, device=gpu_or_stand_in) for one in ((1, 3, 9, 9), (8, 1, 1)))
    before = fast(x, scale)
    scale.data.mul_(2)
    torch.testing.assert_close(fast(x, scale), 2 * before)


@pytest.mark.usefixtures("without_inductor")
def test_a_decoder_keeps_the_bound_of_tf32(gpu, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    model, x = Decoder().eval().cuda(), torch.rand(2, 4, 12, 10, device="cuda")
    result = compiled(model)(x)
    exact = model.double()(x.double())
    assert (result - exact).norm() <= 1e-3 * exact.norm()


@pytest.mark.usefixtures("without_inductor")
def test_a_mean_a_thousand_deviations_from_zero(gpu_or_stand_in):
    model = nn.Sequential(nn.GroupNorm(2, 16), nn.Conv1d(16, 16, 1)).to(gpu_or_stand_in)
    x = 1000 + torch.randn(2, 16, 5000, device=gpu_or_stand_in)
    expect_as_near_as_pytorch(compiled(model)(x), model, x)
    assert fused() == {"1": "group norm before it, bias"}


@pytest.mark.usefixtures("without_inductor")
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_sizes_that_change_need_no_new_graph(gpu_or_stand_in, mode):
    model = Decoder().eval().to(gpu_or_stand_in, torch.bfloat16)
    fast = compiled(model, dynamic=True)
    for turn, shape in enumerate([(2, 4, 12, 10), (3, 4, 9, 16), (2, 4, 12, 10)]):
        with mode(), torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
            x = torch.rand(shape, device=gpu_or_stand_in, dtype=torch.bfloat16)
            expect_as_near_as_pytorch(fast(x), model, x)
    assert fused()["up.1"] == "upsampling, bias"
    assert fused()["stem.0"] == "bias, batch norm, relu6"


@pytest.mark.usefixtures("without_inductor")
def test_a_scale_that_merely_doubles_the_size_is_not_folded(gpu_or_stand_in):
    model = nn.Sequential(nn.Upsample(scale_factor=2.15), nn.Conv1d(8, 8, 3)).to(gpu_or_stand_in)
    assert compiled(model)(torch.rand(1, 8, 6, device=gpu_or_stand_in)).shape[2] == 10
    assert fused() == {"1": "bias"}


@pytest.mark.usefixtures("without_inductor")
@pytest.mark.parametrize(
    ("batch", "between"), [(1, nn.Identity), (2, nn.Identity), (2, nn.Dropout)]
)
def test_an_activation_in_place_after_an_instance_norm(gpu_or_stand_in, batch, between):
    norm = nn.InstanceNorm3d(16, affine=True), between().eval(), nn.LeakyReLU(inplace=True)
    model = nn.Sequential(nn.Conv3d(4, 16, 3), *norm, nn.Conv3d(16, 8, 3)).to(gpu_or_stand_in)
    x = torch.rand(batch, 4, 7, 8, 9, device=gpu_or_stand_in)
    torch.testing.assert_close(compiled(model)(x), model(x), check_stride=True)
    assert fused() == {"0": "bias", "4": "instance norm and leaky_relu before it, bias"}


@pytest.mark.usefixtures("without_inductor")
def test_upsampling_with_channels_last_is_folded(gpu_or_stand_in):
    model = Decoder().up.to(gpu_or_stand_in, torch.bfloat16)
    x = torch.rand(2, 6, 5, 32, device=gpu_or_stand_in, dtype=torch.bfloat16).movedim(-1, 1)
    for tensor in (x, *model.parameters()):
        tensor.random_(-1, 2)
    torch.testing.assert_close(compiled(model)(x), model(x), rtol=0, atol=0, check_stride=True)
    assert fused() == {"1": "upsampling, bias"}


class InvertedBottleneck(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.norm = nn.Conv2d(16, 16, 3, padding=1, groups=16), nn.LayerNorm(16)
        self.mlp = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Dropout(), nn.Linear(64, 16))
        self.scale = nn.Parameter(torch.rand(16))

    def forward(self, x):
        pixels = self.mlp(self.norm(self.mix(x).permute(0, 2, 3, 1)))
        return x + pixels.permute(0, 3, 1, 2) * self.scale.view(1, -1, 1, 1)


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_linear_layers_on_pixels_are_blocks(gpu_or_stand_in, dynamic, request):
    if gpu_or_stand_in == "cpu":
        request.getfixturevalue("without_inductor")
    model = InvertedBottleneck().eval().to(gpu_or_stand_in, torch.bfloat16)
    x = torch.rand(2, 16, 6, 5, device=gpu_or_stand_in, dtype=torch.bfloat16)
    expect_as_near_as_pytorch(compiled(model, dynamic=dynamic)(x), model, x)
    assert fused() == {
        "mix": "bias",
        "mlp.0": "layer norm before it, bias, gelu",
        "mlp.3": "bias, scale, residual",
    }


class ByHand(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.scale = function, nn.Parameter(torch.rand(16, 1, 1) + 0.5)

    def forward(self, x):
        return self.function(x, self.scale)


def with_channels_last(function):
    return ByHand(lambda x, w: function(x.permute(0, 2, 3, 1), w.flatten()).permute(0, 3, 1, 2))


def centered(x):
    return x - x.mean(1, keepdim=True)


PIXEL_NORMS = {
    "l2": [ByHand(lambda x, w: F.normalize(x.float(), dim=1).to(x.dtype) * 4 * w + 0.0)],
    "layer": [
        with_channels_last(lambda x, w: F.layer_norm(x, (16,), w, w)),
        ByHand(lambda x, w: (y := centered(x)) / (y.pow(2).mean(1, True) + 1e-6).sqrt() * w + w),
    ],
    "rms": [
        with_channels_last(lambda x, w: F.rms_norm(x, (16,), w, 1e-5)),
        ByHand(lambda x, w: (x * (x.float().pow(2).mean(1, True) + 1e-6).rsqrt()).to(x.dtype) * w),
    ],
}


@pytest.mark.usefixtures("without_inductor")
@pytest.mark.parametrize(
    ("kind", "norm"), [(kind, one) for kind, norms in PIXEL_NORMS.items() for one in norms]
)
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_norm_over_channels_ends_a_block(gpu_or_stand_in, kind, norm, dynamic):
    model = nn.Sequential(nn.Conv2d(8, 16, 3), norm, nn.SiLU(), nn.Conv2d(16, 8, 1))
    model = copy.deepcopy(model).to(gpu_or_stand_in, torch.bfloat16)
    x = torch.rand(2, 8, 9, 12, device=gpu_or_stand_in, dtype=torch.bfloat16)
    result, exact = compiled(model, dynamic=dynamic)(x), copy.deepcopy(model).double()(x.double())
    assert (result - exact).norm() <= 1.1 * (model(x) - exact).norm()
    assert fused() == {"0": f"bias, {kind} norm, silu", "3": "bias"}


@pytest.mark.usefixtures("without_inductor")
@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
def test_padding_modes_are_fused(gpu_or_stand_in, mode):
    model = nn.Sequential(nn.Conv2d(8, 16, (3, 5), padding=(1, 2), padding_mode=mode), nn.ReLU())
    model = model.to(gpu_or_stand_in, torch.bfloat16)
    x = torch.rand(2, 8, 9, 12, device=gpu_or_stand_in, dtype=torch.bfloat16)
    expect_as_near_as_pytorch(compiled(model, dynamic=False)(x), model, x)
    assert fused() == {"0": f"{mode} padding, bias, relu"}


@pytest.mark.usefixtures("without_inductor")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("shape", [(1, 16, 7, 7), (3, 16, 14, 15)])
def test_a_gate_begins_a_pointwise_block(gpu_or_stand_in, dtype, shape):
    model = InvertedResidual(16, 16, exp_ratio=6, act_layer=nn.SiLU, se_layer=SqueezeExcite)
    model = model.eval().to(gpu_or_stand_in, dtype)
    x = torch.randn(shape, device=gpu_or_stand_in, dtype=dtype)
    expect_as_near_as_pytorch(compiled(model)(x), model, x)
    assert fused()["conv_pwl"] == "gate before it, batch norm, residual"


@pytest.mark.usefixtures("without_inductor")
@pytest.mark.parametrize("has_bias", [False, True])
def test_upsampling_is_folded_only_where_that_adds_no_error(gpu_or_stand_in, has_bias):
    layers = nn.Conv2d(8, 64, 1), nn.Upsample(scale_factor=2), nn.Conv2d(64, 64, 3, bias=has_bias)
    model = nn.Sequential(*layers).to(gpu_or_stand_in, torch.bfloat16)
    x = torch.randn(1, 8, 20, 20, device=gpu_or_stand_in, dtype=torch.bfloat16)
    result = compiled(model)(x)
    # On a CPU, PyTorch adds the bias before it rounds.
    if gpu_or_stand_in == "cuda" or not has_bias:
        expect_as_near_as_pytorch(result, model, x)
    assert fused()["2"].startswith("upsampling")
    assert any("w=64x64x4x4" in one for one in problems_so_far()) == has_bias


@pytest.mark.usefixtures("without_inductor")
def test_workspace_lies_in_the_memory_that_large_images_have_left(gpu):
    faltung.torch.configure(select="heuristic", algorithm="dense")
    sides = (16, 64, 3, 1), (64, 64, 3, 1), (64, 256, 3, 4), (256, 256, 3, 1)
    model = nn.Sequential(*(nn.Conv2d(*one) for one in sides))
    model = model.to("cuda", torch.bfloat16, memory_format=torch.channels_last)
    x = torch.rand(1, 16, 132, 132).to("cuda", torch.bfloat16, memory_format=torch.channels_last)
    fast = compiled(model)
    expect_as_near_as_pytorch(fast(x), model, x)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    y = fast(x)
    two_images, last_filter = 2 * 2 * 64 * 130 * 130, model[-1].weight.nbytes
    assert torch.cuda.max_memory_allocated() - before < two_images + y.nbytes + last_filter / 2


class CausalDecoder(nn.Module):
    """It decodes a few frames at a time, and keeps the last two before each layer."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv3d(4, 16, 1)
        self.layers = nn.ModuleList(nn.Conv3d(16, 16, 3) for _ in range(2))

    def forward(self, video):
        caches, results = ["empty"] * 2, []
        for x in video.split([1, 1, 3, 2], 2):
            x = self.stem(x)
            for at, layer in enumerate(self.layers):
                frames, cache = F.silu(F.normalize(x, dim=1) * 4), caches[at]
                caches[at] = frames[:, :, -2:].clone()
                if cache == "empty":
                    missing = 2
                else:
                    if frames.shape[2] < 2:
                        caches[at] = torch.cat([cache[:, :, -1].unsqueeze(2), caches[at]], 2)
                    frames, missing = torch.cat([cache, frames], 2), 2 - cache.shape[2]
                x = x + layer(F.pad(frames, (1, 1, 1, 1, missing, 0)))
            results.append(x)
        return torch.cat(results, 2)


@pytest.mark.usefixtures("without_inductor")
def test_a_cache_of_frames_stays_in_the_chain(gpu_or_stand_in):
    model = CausalDecoder().to(gpu_or_stand_in, torch.bfloat16)
    x = torch.rand(2, 4, 7, 6, 10, device=gpu_or_stand_in, dtype=torch.bfloat16)
    expect_as_near_as_pytorch(compiled(model)(x), model, x)
    words = {row.fused for row in faltung.torch.summary().rows}
    assert "join of time, l2 norm and silu before it, bias, residual" in words


@pytest.mark.usefixtures("without_inductor")
def test_a_large_filter_is_left_and_its_results_are_scaled(gpu_or_stand_in):
    model = nn.Sequential(nn.Conv2d(128, 128, 3), nn.BatchNorm2d(128), nn.ReLU()).eval()
    model = model.to(gpu_or_stand_in, torch.bfloat16)
    x = torch.rand(1, 128, 30, 30, device=gpu_or_stand_in, dtype=torch.bfloat16)
    for _ in range(2):
        model[1].running_var.uniform_(0.5, 2)
        expect_as_near_as_pytorch(compiled(model)(x), model, x)
    assert any("w=128x128x3x3" in one and "scale=1" in one for one in problems_so_far())


@pytest.mark.usefixtures("without_inductor")
def test_filters_are_folded_into_the_memory_that_large_images_have_left(gpu_or_stand_in):
    # Workspace would lie in the same buffer.
    faltung.torch.configure(select="heuristic", workspace_limit=0)
    layers = [(4, 32, 1), (32, 32, 1), (32, 96, 8), *[(96, 96, 1)] * 6]
    blocks = [
        (nn.Conv2d(*one[:2], 3, one[2], 1), nn.BatchNorm2d(one[1]), nn.ReLU()) for one in layers
    ]
    model = nn.Sequential(*(part for block in blocks for part in block)).eval()
    model = model.to(gpu_or_stand_in, memory_format=torch.channels_last)
    x = torch.rand(1, 4, 64, 64, device=gpu_or_stand_in).to(memory_format=torch.channels_last)
    fast = compiled(model)
    torch.testing.assert_close(fast(x), model(x))
    with torch.profiler.profile(activities=ON_HOST, profile_memory=True) as profile:
        fast(x)
    assert not any("w=96x96x3x3" in one and "scale=1" in one for one in problems_so_far())
    largest = max(one.cpu_memory_usage + one.device_memory_usage for one in profile.events())
    two_images = 2 * 4 * 32 * 64 * 64
    assert two_images <= largest < 1.5 * two_images


@pytest.mark.usefixtures("without_inductor")
def test_a_narrow_shortcut_lets_the_norm_beside_it_work_in_place():
    sides = (8, 64), (64, 16), (64, 16)
    layers = nn.ModuleList(nn.Conv1d(*one, 1) for one in sides)

    def model(x):
        wide = layers[0](x)
        return layers[1](F.group_norm(wide, 4)), layers[2](wide)

    x = torch.rand(1, 8, 1000)
    fast = compiled(model)
    torch.testing.assert_close(fast(x), model(x))
    with torch.profiler.profile(activities=ON_HOST, profile_memory=True) as profile:
        fast(x)
    largest = max(one.cpu_memory_usage for one in profile.events())
    assert 4 * 64 * 1000 <= largest < 2 * 4 * 64 * 1000


def test_the_problems_of_all_chains_are_known_before_the_first_call(gpu_or_stand_in, monkeypatch):
    lists = []
    monkeypatch.setattr(stateless, "compile_first_kernels", lambda one, *_, **__: lists.append(one))
    monkeypatch.setattr("faltung.torch._pytorch.inductor", lambda graph, *_: graph)
    model = nn.Sequential(nn.Conv1d(4, 16, 3), nn.Tanh(), nn.GroupNorm(2, 16), nn.Conv1d(16, 24, 5))
    compiled(model.to(gpu_or_stand_in))(torch.rand(2, 4, 37, device=gpu_or_stand_in))
    assert len(lists[0]) == 2
    assert set(lists[0]) <= set(problems_so_far())


def test_frames_from_a_cache_across_a_graph_break(gpu):
    layers = nn.ModuleList(nn.Conv3d(16, 16, 3) for _ in range(2)).cuda().bfloat16()

    def model(x, caches):
        kept = []
        for layer, cache in zip(layers, caches, strict=True):
            frames = F.silu(F.normalize(x, dim=1) * 4)
            kept.append(frames[:, :, -2:].clone())
            x = x + layer(F.pad(torch.cat([cache, frames], 2), (1, 1, 1, 1)))
            torch._dynamo.graph_break()
        return x, kept

    x = torch.rand(1, 16, 3, 8, 10, device="cuda", dtype=torch.bfloat16)
    caches = [torch.rand_like(x[:, :, :2]) for _ in layers]
    results = torch.compile(model, backend="faltung")(x, caches)
    torch.testing.assert_close(results, model(x, caches), rtol=0.03, atol=0.03, check_stride=True)


def test_cuda_graphs_follow_the_weights_of_each_model(gpu, by_default):
    faltung.torch.configure()
    models = [Decoder().eval().cuda().bfloat16() for _ in range(2)]
    x = torch.rand(2, 4, 12, 10, device="cuda", dtype=torch.bfloat16)
    for model in models:
        fast = compiled(model, mode="reduce-overhead")
        for _ in range(4):
            expect_as_near_as_pytorch(fast(x), model, x)
            model.stem[1].weight.data *= 1.25
    calls = sum(row.calls for row in faltung.torch.summary().rows)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        fast(x)
    assert sum(row.calls for row in faltung.torch.summary().rows) == calls
    # Only the image is copied into the graph's memory.
    assert sum(one.name == "aten::copy_" for one in profile.events()) <= 1

    plain, graph = compiled(model), torch.cuda.CUDAGraph()
    plain(x)
    with torch.cuda.graph(graph):
        y = plain(x)
    model.residual[0].bias.data += 1
    graph.replay()
    expect_as_near_as_pytorch(y, model, x)
