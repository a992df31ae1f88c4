"""Tables and the chart. A speed-up is PyTorch's time over Faltung's."""

import math
from pathlib import Path
from statistics import geometric_mean

from comparison import calls, fusion, layers, models

LAYER_HEADER = (
    f"{'layer':24}{'pass':16}{'PyTorch µs':>12}{'Faltung µs':>12}{'speed-up':>10}{'over floor':>12}"
)
MODEL_HEADER = (
    f"{'model':18}{'':58}{'PyTorch ms':>12}{'Faltung ms':>12}{'speed-up':>10}{'by wall time':>14}"
)
CALL_HEADER = f"{'layer':12}{'stage':16}{'':12}{'PyTorch µs':>12}{'Faltung µs':>12}{'speed-up':>10}"
FUSION_HEADER = f"{'layer':24}{'':12}{'plain µs':>12}{'fused µs':>12}{'ratio':>10}"

AnyRow = layers.Row | models.Row | calls.Row


def _speed_up(row: AnyRow) -> float:
    return row.pytorch_seconds / (row.faltung_seconds or math.nan)


def _over_floor(row: layers.Row) -> float:
    return row.faltung_seconds / row.floor_seconds


def _times(row: AnyRow, scale: float, decimals: int = 1) -> str:
    peer, own = row.pytorch_seconds * scale, row.faltung_seconds * scale
    return f"{peer:12.{decimals}f}{own:12.{decimals}f}{_speed_up(row):10.2f}"


def layer_line(row: layers.Row) -> str:
    return f"{row.name:23} {row.direction:16}{_times(row, 1e6)}{_over_floor(row):12.1f}"


def model_line(row: models.Row) -> str:
    wall = f"{row.wall_seconds[0] / row.wall_seconds[1]:14.2f}" if row.wall_seconds else ""
    times = _times(row, 1 if row.part.startswith("kernels") else 1e3, 2)
    return f"{row.name:17} {row.setting:11}{row.stage:11}{row.part:36}{times}{wall}"


def call_line(row: calls.Row) -> str:
    return f"{row.name:12}{row.stage:16}{row.setting:12}{_times(row, 1e6)}"


def fusion_line(row: fusion.Row) -> str:
    plain, fused = row.plain_seconds * 1e6, row.fused_seconds * 1e6
    return f"{row.name:23} {row.setting:12}{plain:12.1f}{fused:12.1f}{fused / plain:10.2f}"


def _by_setting_and_family(rows: list[layers.Row]) -> dict[str, dict[str, list[layers.Row]]]:
    groups: dict[str, dict[str, list[layers.Row]]] = {}
    for row in rows:
        groups.setdefault(row.setting, {}).setdefault(row.family, []).append(row)
    for families in groups.values():
        families["all"] = [row for members in families.values() for row in members]
        families.pop("", None)
    return groups


def family_table(rows: list[layers.Row]) -> str:
    lines = [f"\n{'':12}{'family':12}{'speed-up':>10}{'at worst':>10}{'over floor':>12}"]
    for setting, families in _by_setting_and_family(rows).items():
        for family, members in families.items():
            speed_ups = [_speed_up(row) for row in members]
            lines.append(
                f"{setting:12}{family:12}{geometric_mean(speed_ups):10.2f}{min(speed_ups):10.2f}"
                f"{geometric_mean(map(_over_floor, members)):12.1f}"
            )
    return "\n".join(lines)


def draw(rows: list[layers.Row], machine: str, file: Path) -> None:
    from matplotlib.figure import Figure

    groups = _by_setting_and_family(rows)
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    axes = figure.subplots()
    width = 0.8 / len(groups)
    for number, (setting, families) in enumerate(groups.items()):
        places = [place - 0.4 + (number + 0.5) * width for place in range(len(families))]
        heights = [geometric_mean(map(_speed_up, members)) for members in families.values()]
        axes.bar_label(axes.bar(places, heights, width, label=setting), fmt="%.1f", fontsize=8)
        axes.set_xticks(range(len(families)), list(families))
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set(ylabel="Speed-up over PyTorch", title=machine)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right upper", frameon=False)
    figure.savefig(file)
