"""One channel under a large filter, on a CPU, beside the methods of scipy.signal."""

from functools import partial

import faltung
import numpy as np

from comparison.serving import Row
from comparison.timing import medians, wall_timer

SUITE = ["1000000:16384", "960000:192000", "1024x1024:101x101", "128x128x128:25x25x25"]
_TYPES = {"f32": np.float32, "f64": np.float64}


def measure(text: str, dtype: str, engine: faltung.Engine) -> Row:
    """`text` is the signal's shape, and after a colon the filter's."""
    from scipy import fft, signal

    random = np.random.default_rng(0)
    shapes = ([int(size) for size in shape.split("x")] for shape in text.split(":"))
    x, w = (random.standard_normal(shape).astype(_TYPES[dtype]) for shape in shapes)
    peers = {one.__name__: partial(one, x, w) for one in (signal.fftconvolve, signal.oaconvolve)}
    own = partial(
        faltung.forward, x[None, None], w[None, None], padding="full", flip=True, engine=engine
    )
    expected = signal.fftconvolve(x, w)
    error = float(np.linalg.norm(own()[0, 0] - expected) / np.linalg.norm(expected))
    if not error <= 1e-5:
        raise ArithmeticError(f"{text} is off by {error:.2g}, expected 1e-05")
    runs = {**peers, "Faltung": own}
    with fft.set_workers(-1):
        times = medians([wall_timer(run, "cpu") for run in runs.values()], 3)
    return Row(
        f"{text.replace(':', ' under ')}, {dtype}", dict(zip(runs, times, strict=True)), list(peers)
    )
