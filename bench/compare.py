"""Measures Faltung beside PyTorch, on layers, whole models or host time per call.

`blocks` is inference under backend="faltung" on a GPU, and `training` is that too.
`serving` adds ONNX Runtime and OpenVINO, for inference on a CPU. `signals` is beside SciPy.
`fusion` measures what a bias and a ReLU add to our forward pass. `table` puts a run into a page.
docs/performance.md has the method.
"""

import argparse
import dataclasses
import itertools
import json
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from importlib.metadata import version
from pathlib import Path

import faltung.torch
import torch
from comparison import (
    blocks,
    calls,
    fusion,
    layers,
    models,
    report,
    serving,
    signals,
    starts,
    tables,
    workload,
)
from comparison.settings import LAYOUTS, TYPES, Setting


def names(allowed: Sequence[str] = ()) -> Callable[[str], list[str]]:
    def split(text: str) -> list[str]:
        given = text.split(",")
        if allowed and not set(given) <= set(allowed):
            raise argparse.ArgumentTypeError(f"got {text}, expected some of {','.join(allowed)}")
        return given

    return split


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"got {text}, expected 1 or more")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    shared = argparse.ArgumentParser(add_help=False)
    shared.add_argument(
        "--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu"
    )
    shared.add_argument("--dtype", type=names(list(TYPES)), help="default: bf16, or f32 on a CPU")
    shared.add_argument("--layout", type=names(LAYOUTS), default=LAYOUTS)
    shared.add_argument("--batch", type=positive)
    shared.add_argument("--store", default="none", help="default: none, which tunes afresh")
    shared.add_argument("--json", type=Path, help="write every row to this file")
    shared.add_argument("--commit", help="that was built (default: the checkout's)")
    parser = argparse.ArgumentParser(description=__doc__)
    modes = parser.add_subparsers(dest="mode", required=True)
    listed = argparse.ArgumentParser(add_help=False, parents=[shared])
    listed.add_argument("file", type=Path)
    listed.add_argument("--name", type=names())
    listed.add_argument("--family", type=names())
    modes.add_parser("fusion", parents=[listed]).set_defaults(direction=["forward"])
    by_layer = modes.add_parser("layers", parents=[listed])
    by_layer.add_argument(
        "--pass", dest="direction", type=names(layers.PASSES), default=layers.PASSES
    )
    by_layer.add_argument("--chart", type=Path, help="draw the families into this SVG or PNG file")
    by_model = modes.add_parser("models", parents=[shared])
    by_model.add_argument("model", nargs="*", default=workload.SUITE, help="or any of timm's")
    stages = names(["training", "inference", *starts.STAGES])
    by_model.add_argument("--stage", type=stages, default=[None])
    by_model.add_argument("--seconds", type=positive, default=60, help="of steps after a start")
    by_model.add_argument("--as", dest="ways", type=names(models.MODES), default=models.MODES[:2])
    by_model.add_argument("--jobs", type=positive, default=6, help="models that compile at once")
    for mode, suite in (("blocks", blocks.SUITE), ("training", blocks.TRAINING_SUITE)):
        fused = modes.add_parser(mode, parents=[shared])
        fused.add_argument("model", nargs="*", default=suite, help="NAME, or NAME:BATCH as graphs")
        fused.add_argument("--profiles", type=Path, help="a folder for each side's list of kernels")
    served = modes.add_parser("serving", parents=[shared])
    served.add_argument("model", nargs="*", default=serving.SUITE, help="NAME:BATCH or NAME:SHAPE")
    served.add_argument("--seconds", type=positive, default=40, help="of turns for each model")
    by_signal = modes.add_parser("signals", parents=[shared])
    by_signal.add_argument("shapes", nargs="*", default=signals.SUITE, help="SIGNAL:FILTER")
    by_call = modes.add_parser("calls", parents=[shared])
    by_call.add_argument("--channels", type=positive, default=8)
    by_call.add_argument("--side", type=positive, default=4, help="of the square image")
    table = modes.add_parser("table")
    table.add_argument("json", type=Path, help="what --json has written")
    table.add_argument("page", type=Path)
    table.add_argument("name", help="as in the page's <!-- table NAME -->")
    table.add_argument("--brief", action="store_true", help="of models, each side's better layout")
    return parser.parse_args()


def choose_layers(arguments: argparse.Namespace) -> list[layers.Layer]:
    def is_chosen(layer: layers.Layer) -> bool:
        filters = {key: getattr(arguments, key) for key in ("name", "family", "direction")}
        return all(not kept or getattr(layer, key) in kept for key, kept in filters.items())

    chosen = list(filter(is_chosen, layers.read(arguments.file, arguments.device, arguments.batch)))
    if not chosen:
        raise ValueError(f"no layer of {arguments.file} passes the filters")
    return chosen


def compare_fusion(arguments: argparse.Namespace, settings: list[Setting]) -> list[fusion.Row]:
    chosen = choose_layers(arguments)
    print(f"\n{report.FUSION_HEADER}")
    rows = []
    for setting, layer in itertools.product(settings, chosen):
        rows.append(fusion.measure(layer, setting))
        print(report.fusion_line(rows[-1]), flush=True)
    return rows


def compare_layers(
    arguments: argparse.Namespace, settings: list[Setting], machine: str
) -> Iterator[layers.Row]:
    chosen = choose_layers(arguments)
    rows = []
    for setting in settings:
        print(f"\n{setting}\n{report.LAYER_HEADER}")
        setting.apply()
        rates = layers.measure_rates(setting)
        for layer in chosen:
            rows.append(layers.measure(layer, setting, rates))
            print(report.layer_line(rows[-1]), flush=True)
            yield rows[-1]
    print(report.family_table(rows))
    if arguments.chart:
        report.draw(rows, machine, arguments.chart)


def compare_models(arguments: argparse.Namespace, settings: list[Setting]) -> Iterator[models.Row]:
    print(f"\n{report.MODEL_HEADER}")
    for stage in arguments.stage:
        jobs = [
            models.Job(name, setting, stage, arguments.batch, arguments.ways)
            for name, setting in itertools.product(arguments.model, settings)
            if name not in workload.ONE_LAYOUT or setting.layout == arguments.layout[0]
        ]
        waves = [jobs[at : at + arguments.jobs] for at in range(0, len(jobs), arguments.jobs)]
        measure = (
            partial(starts.measure, seconds=arguments.seconds)
            if stage in starts.STAGES
            else partial(models.measure, store=arguments.store)
        )
        for row in itertools.chain.from_iterable(map(measure, waves)):
            print(report.model_line(row), flush=True)
            yield row


def compare_blocks(arguments: argparse.Namespace, settings: list[Setting]) -> Iterator[blocks.Row]:
    if arguments.device != "cuda":
        raise ValueError(f"{arguments.mode} needs a GPU; `serving` measures blocks on a CPU")
    if arguments.profiles:
        arguments.profiles.mkdir(parents=True, exist_ok=True)
    jobs = [
        blocks.Job(name, setting, "training" if arguments.mode == "training" else "inference")
        for name, setting in itertools.product(dict.fromkeys(arguments.model), settings)
        if name not in workload.ONE_LAYOUT or setting.layout == arguments.layout[0]
    ]
    for row in blocks.measure(jobs, arguments.store, arguments.profiles):
        print(" | ".join(tables.cells_of_blocks(dataclasses.asdict(row))), flush=True)
        yield row


def printed(rows: Iterable[serving.Row]) -> Iterator[serving.Row]:
    for row in rows:
        times = (f"{way} {seconds * 1e3:.2f}" for way, seconds in row.seconds.items())
        print(f"{row.name}, in ms: {'; '.join(times)}", flush=True)
        yield row


def present_commit() -> str:
    command = ["git", "-C", str(Path(__file__).parent), "describe", "--always", "--dirty"]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"


def compare_calls(arguments: argparse.Namespace, settings: list[Setting]) -> list[calls.Row]:
    shape = [arguments.batch or 1, arguments.channels, arguments.side, arguments.side]
    print(f"\nHost time per eager call on {'x'.join(map(str, shape))}\n{report.CALL_HEADER}")
    rows = []
    for setting in settings:
        setting.apply()
        for name, stage in itertools.product(calls.LAYERS, calls.STAGES):
            rows.append(calls.measure(name, stage, shape, setting))
            print(report.call_line(rows[-1]), flush=True)
    return rows


def main() -> None:
    arguments = parse_arguments()
    if arguments.mode == "table":
        run = json.loads(arguments.json.read_text())
        tables.write(run, arguments.page, arguments.name, arguments.brief)
        return
    device = "cpu" if arguments.mode in ("serving", "signals") else arguments.device
    types = arguments.dtype or ["bf16" if device == "cuda" else "f32"]
    settings = [Setting(device, name, layout) for name in types for layout in arguments.layout]
    engine = faltung.torch.configure(store=arguments.store, select="tune", retune="always")
    if device == "cuda" and "cuda:0" not in engine.devices():
        raise ValueError("Faltung has no GPU here; `faltung devices` says why")
    model = engine.devices()["cuda:0" if device == "cuda" else "cpu"]
    peer = (
        f"cuDNN {torch.backends.cudnn.version()}"
        if device == "cuda"
        else f"{torch.get_num_threads()} threads"
    )
    machine = f"{model}, PyTorch {torch.__version__}, {peer}"
    print(machine)
    rows: Iterable[report.AnyRow | fusion.Row | serving.Row | blocks.Row]
    if arguments.mode == "layers":
        rows = compare_layers(arguments, settings, machine)
    elif arguments.mode == "fusion":
        rows = compare_fusion(arguments, settings)
    elif arguments.mode == "models":
        rows = compare_models(arguments, settings)
    elif arguments.mode in ("blocks", "training"):
        rows = compare_blocks(arguments, settings)
    elif arguments.mode == "serving":
        machine += "".join(f", {one} {version(one)}" for one in ("onnxruntime", "openvino"))
        if len(types) > 1:
            raise ValueError(f"got {len(types)} types, expected one for each run of serving")
        rows = printed(serving.measure(one, types[0], arguments.seconds) for one in arguments.model)
    elif arguments.mode == "signals":
        machine += f", SciPy {version('scipy')}"
        cases = itertools.product(("f32", "f64"), arguments.shapes)
        rows = printed(signals.measure(text, dtype, engine) for dtype, text in cases)
    else:
        rows = compare_calls(arguments, settings)
    commit = arguments.commit or present_commit()
    fields = []
    # Row by row, so that a run which is cut short keeps what it has measured.
    for row in rows:
        fields.append(dataclasses.asdict(row))
        if arguments.json:
            run = {"mode": arguments.mode, "machine": machine, "commit": commit, "rows": fields}
            arguments.json.write_text(json.dumps(run, indent=1))


if __name__ == "__main__":
    try:
        main()
    except (OSError, ValueError) as error:
        print(f"compare: {error}", file=sys.stderr)
        sys.exit(2)
