"""Lists an ONNX model's convolutions for the `faltung` command, which runs this as a process."""

import argparse
import sys
from collections.abc import Sequence

from faltung._onnx.layers import PASSES, layers_of
from faltung._onnx.shapes import load_with_shapes


def main(words: Sequence[str]) -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", required=True)
    parser.add_argument("--axis", action="append", default=[])
    parser.add_argument("--pass", action="append", dest="passes")
    parser.add_argument("--batch", type=int)
    arguments = parser.parse_args(words)
    try:
        model = load_with_shapes(arguments.model, arguments.axis, arguments.batch)
        text, status = "\n".join(layers_of(model, arguments.passes or PASSES)), 0
    except ValueError as error:
        text, status = str(error), 2
    sys.stdout.buffer.write(text.encode(errors="replace"))
    return status
