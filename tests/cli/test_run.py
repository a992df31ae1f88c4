"""`faltung run`, against NumPy."""

import io
import subprocess

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

RANDOM = np.random.default_rng(0)
X = RANDOM.integers(-2, 3, (2, 3, 7, 6)).astype(np.float32)
W = RANDOM.integers(-2, 3, (4, 3, 3, 2)).astype(np.float32)
BIAS = np.arange(4, dtype=np.float32)
DY = RANDOM.integers(-2, 3, (2, 4, 7, 7)).astype(np.float32)
PATCHES = sliding_window_view(np.pad(X, [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 2), axis=(2, 3))
Y = np.einsum("nchwrs,kcrs->nkhw", PATCHES, W)


@pytest.fixture
def run(faltung, tmp_path):
    def run(problem, device="cpu", status=0, **arrays):
        flags = []
        for name, array in arrays.items():
            path = tmp_path / f"{name}.npy"
            if isinstance(array, bytes):
                path.write_bytes(array)
            else:
                np.save(path, array)
            flags += [f"--{name}", path]
        problem += " allow_transforms=0"
        done = faltung(
            "run", problem, *flags, "--out", "out.npy", "--device", device, status=status
        )
        return np.load(tmp_path / "out.npy") if status == 0 else done.stderr

    return run


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16])
def test_forward_keeps_the_type_of_the_files(run, device, dtype):
    y = run("forward pad=1", device, x=X.astype(dtype), w=W.astype(dtype), bias=BIAS.astype(dtype))
    assert y.dtype == dtype
    np.testing.assert_array_equal(y, Y + BIAS[:, None, None])


def test_bf16_travels_as_two_byte_void(run):
    def to_bf16(array):
        return (np.ascontiguousarray(array).view(np.uint32) >> 16).astype(np.uint16).view("V2")

    assert run("pad=1", x=to_bf16(X), w=to_bf16(W)).tobytes() == to_bf16(Y).tobytes()


@pytest.mark.parametrize(
    ("fields", "w_axes"),
    [("", (0, 2, 3, 1)), ("filter=hwio", (2, 3, 1, 0)), ("filter=oihw", (0, 1, 2, 3))],
)
def test_files_have_their_axes_in_the_order_of_the_layout(run, device, fields, w_axes):
    y = run(f"pad=1 layout=nhwc {fields}", device, x=X.transpose(0, 2, 3, 1), w=W.transpose(w_axes))
    np.testing.assert_array_equal(y, Y.transpose(0, 2, 3, 1))


def test_backward_passes_and_transposed(run, device):
    dx = np.zeros((2, 3, 9, 8), np.float32)
    for r, s in np.ndindex(3, 2):
        dx[:, :, r : r + 7, s : s + 7] += np.einsum("nkhw,kc->nchw", DY, W[:, :, r, s])
    dx = dx[:, :, 1:-1, 1:-1]
    np.testing.assert_array_equal(run("backward_data x=2x3x7x6 pad=1", device, dy=DY, w=W), dx)
    np.testing.assert_array_equal(run("transposed pad=1", device, x=DY, w=W), dx)
    np.testing.assert_array_equal(
        run("backward_filter w=4x3x3x2 pad=1", device, x=X, dy=DY),
        np.einsum("nchwrs,nkhw->kcrs", PATCHES, DY),
    )
    np.testing.assert_array_equal(run("backward_bias", device, dy=DY), DY.sum((0, 2, 3)))


def test_beta_adds_to_the_existing_file(run):
    run("pad=1", x=X, w=W)
    np.testing.assert_array_equal(run("pad=1 beta=2", x=X, w=W), 3 * Y)


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_fortran_order_and_big_endian_in_each_version(run, version):
    x, w = io.BytesIO(), io.BytesIO()
    np.lib.format.write_array(x, np.asfortranarray(X), version)
    np.lib.format.write_array(w, np.asfortranarray(W).astype(">f4"), version)
    np.testing.assert_array_equal(run("pad=1", x=x.getvalue(), w=w.getvalue()), Y)


def test_an_empty_batch(run, device):
    assert run("pad=1", device, x=X[:0], w=W).shape == (0, 4, 7, 7)


@pytest.mark.parametrize(
    ("problem", "arrays", "message"),
    [
        ("forward", {"x": X}, "forward needs --w"),
        ("forward", {"x": X, "w": W, "dy": DY}, "does not read --dy"),
        ("sideways", {"x": X, "w": W}, "'sideways'"),
        ("forward", {"x": X, "w": W[:, :2]}, "w (4x2x3x2) has 2 input channels"),
        ("forward", {"x": X, "w": W.astype(np.float64)}, "dtype=f64, expected dtype=f32"),
        ("forward", {"x": X.astype(np.int32), "w": W}, "the type is '<i4'"),
        ("forward", {"x": X, "w": W, "bias": BIAS[:3]}, "shape 3, expected f32 of shape 4"),
        ("forward", {"x": b"1,2,3\n4,5,6\n7,8,9", "w": W}, "does not start like a .npy"),
        ("forward x=9x9x9x9", {"x": X, "w": W}, "x=2x3x7x6, expected x=9x9x9x9"),
        ("backward_data", {"dy": DY, "w": W}, "x is missing"),
    ],
)
def test_bad_input_is_explained_and_leaves_the_output(run, tmp_path, problem, arrays, message):
    (tmp_path / "out.npy").write_text("precious")
    assert message in run(problem, status=2, **arrays)
    assert (tmp_path / "out.npy").read_text() == "precious"


def test_every_truncation_of_a_file_is_bad_input(run, tmp_path):
    np.save(tmp_path / "whole.npy", W)
    whole = (tmp_path / "whole.npy").read_bytes()
    for length in [*range(0, 140, 3), len(whole) - 1]:
        assert "w.npy" in run("forward", status=2, x=X, w=whole[:length])


def test_a_file_is_read_no_further_than_its_header_says(faltung, run, tmp_path):
    np.save(tmp_path / "whole.npy", W)
    whole = (tmp_path / "whole.npy").read_bytes()
    with subprocess.Popen(["cat", "whole.npy", "/dev/zero"], cwd=tmp_path, stdout=-1) as endless:
        command = [faltung.path, "run", "", "--x=/dev/stdin", "--w=whole.npy", "--out=out.npy"]
        done = subprocess.run(command, cwd=tmp_path, stdin=endless.stdout, capture_output=True)
    assert b"more than 288 bytes of data, expected 72 values" in done.stderr
    boastful = whole.replace(b"(4, 3, 3, 2), }" + b" " * 12, b"(4000000000000, 3, 3, 2), }")
    assert "288 bytes of data, expected 72000000000000" in run("", status=2, x=X, w=boastful)


def test_a_result_that_cannot_fit_in_memory_is_refused(run, tmp_path):
    (tmp_path / "out.npy").write_text("precious")
    assert "cannot allocate" in run("pad=1000000", status=1, x=X, w=W)
    assert (tmp_path / "out.npy").read_text() == "precious"
