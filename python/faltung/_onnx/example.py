"""Finds the shapes that depend on data, by running an example through ONNX Runtime."""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy
import onnx

from faltung._onnx.shapes import Shape, inputs_of


def _load(path: str) -> Any:
    try:
        return numpy.load(path, allow_pickle=False)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror or error}") from error
    except Exception as error:
        raise ValueError(
            f"{path} does not parse, expected a .npy or .npz file of numbers"
        ) from error


def read_example(model: Any, words: Sequence[str]) -> dict[str, Any]:
    """An array for each input, from such words as all.npz, ids=ids.npy or a lone input.npy."""
    inputs = {value.name: value for value in inputs_of(model)}
    arrays: dict[str, Any] = {}
    for word in words:
        name, _, path = word.partition("=")
        if name not in inputs:
            name, path = next(iter(inputs), "") if len(inputs) == 1 else word, word
        loaded = _load(path)
        arrays |= {name: loaded} if isinstance(loaded, numpy.ndarray) else dict(loaded)
    if arrays.keys() != inputs.keys():
        raise ValueError(f"--example has {', '.join(arrays)}, expected {', '.join(inputs)}")
    for name, array in arrays.items():
        dtype = onnx.helper.tensor_dtype_to_np_dtype(inputs[name].type.tensor_type.elem_type)
        if not numpy.can_cast(array.dtype, dtype, "same_kind"):
            raise ValueError(f"--example has {name} in {array.dtype}, expected {dtype}")
        arrays[name] = array.astype(dtype)
    return arrays


def observe(model: Any, folder: Path, example: dict[str, Any]) -> dict[str, list[list[Shape]]]:
    """For each node that ran, the shapes of its inputs in each distinct run."""
    try:
        import onnxruntime
    except ImportError as error:
        raise ValueError(
            "got --example, expected the Python package onnxruntime with it"
        ) from error

    # Its profiler sees into branches and loops, which outputs could not.
    options = onnxruntime.SessionOptions()
    options.enable_profiling = True
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.add_session_config_entry("session.disable_prepacking", "1")
    options.add_session_config_entry(
        "session.model_external_initializers_file_folder_path", str(folder)
    )
    onnxruntime.set_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        options.profile_file_prefix = str(Path(scratch, "profile"))
        try:
            session = onnxruntime.InferenceSession(
                model.SerializeToString(), options, ["CPUExecutionProvider"]
            )
            session.run(None, example)
        except Exception as error:
            raise ValueError(f"ONNX Runtime cannot run the example: {error}") from error
        events = json.loads(Path(session.end_profiling()).read_bytes())
    runs: dict[str, list[list[Shape]]] = {}
    for event in events:
        given = event.get("args", {}).get("input_type_shape", [])
        shapes = [tuple(shape) for one in given for shape in one.values()]
        known = runs.setdefault(event["name"].removesuffix("_kernel_time"), [])
        if shapes and shapes not in known:
            known.append(shapes)
    return runs
