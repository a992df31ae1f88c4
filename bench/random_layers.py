"""Prints seeded random layers for `compare.py layers`, to find those on which Faltung is slow."""

import argparse
import math
import random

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
# A pass then takes some milliseconds on a CPU.
LEAST_PRODUCTS, MOST_PRODUCTS, MOST_ELEMENTS = 3e6, 6e8, 4e6


def draw(pick: random.Random) -> str | None:
    """None if the layer is too small or too large."""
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
    pads = [one // 2 * dilation for one in taps] if pick.random() < 0.7 else [0] * axes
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
    if not LEAST_PRODUCTS <= products <= MOST_PRODUCTS:
        return None
    if max(map(math.prod, (x, w, y))) > MOST_ELEMENTS:
        return None
    image, kernel, padding = ("x".join(map(str, one)) for one in (x, w, pads))
    return f"x={image} w={kernel} stride={stride} pad={padding} dilation={dilation} groups={groups}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seed", type=int)
    parser.add_argument("count", type=int)
    arguments = parser.parse_args()
    pick = random.Random(arguments.seed)
    layers: dict[str, None] = {}
    while len(layers) < arguments.count:
        if layer := draw(pick):
            layers[layer] = None
    print(*layers, sep="\n")


if __name__ == "__main__":
    main()
