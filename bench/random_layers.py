"""Prints seeded random layers for `compare.py layers`, to find those on which Faltung is slow."""

import argparse
import math
import random
from typing import NamedTuple

CHANNELS = [1, 2, 3, 4, 8, 12, 16, 20, 24, 32, 40, 48, 64, 72, 96, 128, 160, 256, 384, 512, 1024]
SIDES = {
    1: [1, 16, 50, 128, 400, 1000, 4096, 16000],
    2: [1, 4, 7, 8, 14, 17, 28, 32, 56, 75, 112, 160, 256],
    3: [2, 4, 8, 16, 24, 32, 48],
}
TAPS = {
    1: [1, 2, 3, 4, 5, 7, 9, 16, 31, 64],
    2: [1, 1, 2, 3, 3, 3, 4, 5, 7, 11],
    3: [1, 2, 3, 3, 5],
}
PASSES = ["forward", "backward_data", "backward_filter"]
WIDE_SIDES = {1: 200_000, 2: 600, 3: 100}
# A pass then takes some milliseconds on a CPU.
LEAST_PRODUCTS, MOST_PRODUCTS, MOST_ELEMENTS = 3e6, 6e8, 4e6


class Layer(NamedTuple):
    batch: int
    inputs: int
    outputs: int
    groups: int
    sides: list[int]
    taps: list[int]
    stride: int
    dilation: int
    is_padded: bool


def draw_usual(pick: random.Random) -> Layer:
    axes = pick.choice([1, 2, 2, 2, 3])
    batch = pick.choice([1, 1, 2, 4, 8, 32])
    inputs, outputs = pick.choice(CHANNELS), pick.choice(CHANNELS)
    groups = pick.choice([1, 1, 1, pick.choice([2, 4, 8, 32]), inputs])
    if groups == inputs:
        outputs = outputs if groups == 1 else inputs * pick.choice([1, 1, 1, 2])
    sides, taps = [pick.choice(SIDES[axes])] * axes, [pick.choice(TAPS[axes])] * axes
    if pick.random() < 0.25:
        sides[0], taps[0] = pick.choice(SIDES[axes]), pick.choice(TAPS[axes])
    stride = pick.choice([1, 1, 1, 2, 2, min(taps)])
    dilation = pick.choice([1, 1, 1, 1, 2, 3])
    return Layer(batch, inputs, outputs, groups, sides, taps, stride, dilation, pick.random() < 0.7)


def draw_wide(pick: random.Random) -> Layer:
    def up_to(most: int) -> int:
        """Each power of two is as likely as the next."""
        return int((most + 1) ** pick.random())

    axes = pick.choice([1, 2, 2, 3])
    groups = pick.choice([1, 1, 1, up_to(4096)])
    inputs, outputs = (groups * up_to(4096 // groups) for _ in range(2))
    sides = [up_to(WIDE_SIDES[axes]) for _ in range(axes)]
    taps = [pick.choice([up_to(min(side, 7)), up_to(side), up_to(side), side]) for side in sides]
    stride = pick.choice([1, 1, 2, up_to(max(taps))])
    dilation = pick.choice([1, 1, 1, up_to(8)])
    is_padded = pick.random() < 0.5
    return Layer(up_to(64), inputs, outputs, groups, sides, taps, stride, dilation, is_padded)


def text_of(layer: Layer, scale: float) -> str | None:
    """None if the layer is too small or too large."""
    batch, inputs, outputs, groups, sides, taps, stride, dilation, is_padded = layer
    pads = [one // 2 * dilation * is_padded for one in taps]
    results = [
        (side + 2 * pad - (count - 1) * dilation - 1) // stride + 1
        for side, pad, count in zip(sides, pads, taps, strict=True)
    ]
    if inputs % groups or outputs % groups or min(results) < 1:
        return None
    x, w, y = (
        [batch, inputs, *sides],
        [outputs, inputs // groups, *taps],
        [batch, outputs, *results],
    )
    products = math.prod(y) * math.prod(w[1:])
    if not LEAST_PRODUCTS <= products / scale <= MOST_PRODUCTS:
        return None
    if max(map(math.prod, (x, w, y))) > MOST_ELEMENTS * scale:
        return None
    image, kernel, padding = ("x".join(map(str, one)) for one in (x, w, pads))
    return f"x={image} w={kernel} stride={stride} pad={padding} dilation={dilation} groups={groups}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seed", type=int)
    parser.add_argument("count", type=int)
    parser.add_argument(
        "--wide", action="store_true", help="any size, with filters and strides up to the image's"
    )
    parser.add_argument(
        "--scale", type=int, choices=[1, 10, 100], default=1, help="of the work and the tensors"
    )
    parser.add_argument("--mixed", action="store_true", help="one pass and layout for each layer")
    arguments = parser.parse_args()
    pick = random.Random(arguments.seed)
    draw = draw_wide if arguments.wide else draw_usual
    layers: dict[str, None] = {}
    while len(layers) < arguments.count:
        if layer := text_of(draw(pick), arguments.scale):
            layers[layer] = None
    for layer in layers:
        direction, layout = pick.choice(PASSES), pick.choice(["nchw", "nhwc"])
        print(f"{direction} {layer} layout={layout}" if arguments.mixed else layer)


if __name__ == "__main__":
    main()
