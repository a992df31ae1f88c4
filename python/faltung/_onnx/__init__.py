"""Lists an ONNX model's convolutions for the `faltung` command, which runs this as a process."""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx

from faltung._onnx.example import observe, read_example
from faltung._onnx.graphs import with_unique_names
from faltung._onnx.layers import PASSES, layers_of
from faltung._onnx.shapes import infer_shapes, read_axes


def _read(arguments: argparse.Namespace) -> dict[str, Any]:
    try:
        model, origins = with_unique_names(
            onnx.load(arguments.model, format="protobuf", load_external_data=False)
        )
    except OSError as error:
        raise ValueError(f"cannot read it: {error.strerror}") from error
    except Exception as error:
        raise ValueError(f"it does not parse ({error}), expected an ONNX model") from error
    axes, runs = read_axes(arguments.axis), None
    if arguments.example:
        if axes:
            raise ValueError("got --axis and --example, expected one of them")
        example = read_example(model, arguments.example)
        runs = observe(model, Path(arguments.model).absolute().parent, example)
        axes = {name: array.shape for name, array in example.items()}
    model = infer_shapes(model, origins, axes, arguments.batch)
    lines, left_out = layers_of(model, origins, runs, arguments.passes or PASSES)
    return {"layers": "\n".join(lines), "left_out": left_out}


def main(words: Sequence[str]) -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", required=True)
    parser.add_argument("--axis", action="append", default=[])
    parser.add_argument("--example", action="append", default=[])
    parser.add_argument("--pass", action="append", dest="passes")
    parser.add_argument("--batch", type=int)
    try:
        text, status = json.dumps(_read(parser.parse_args(words))), 0
    except ValueError as error:
        text, status = str(error), 2
    sys.stdout.buffer.write(text.encode(errors="replace"))
    return status
