"""Prints an exported store with only what the library ships of it: our best config in each race."""

import json
import sys
from pathlib import Path
from typing import Any

Record = dict[str, Any]


def printed(record: Record) -> str:
    return json.dumps(record, ensure_ascii=False, separators=(",", ":"), sort_keys=True)


def checksum(text: str) -> str:
    state = 0xCBF29CE484222325
    for byte in text.encode():
        state = (state ^ byte) * 0x100000001B3 % 2**64
    return f"{state:016x}"


def is_own_kernel(candidate: Record) -> bool:
    is_vendors = candidate["algorithm"] in ("cudnn", "cublaslt")
    return candidate["outcome"] == "timed" and not is_vendors and not candidate["parts"]


def reduced(ranking: Record, best: Record) -> str:
    """Without the verdict, which holds for one machine."""
    left_out = ("checker", "kernels", "version", "checksum")
    best = {key: best[key] for key in best if key not in left_out} | {"checked": False}
    record = {key: ranking[key] for key in ranking if key not in left_out}
    record |= {"device": "sm_90", "candidates": [best]}
    return printed(record | {"checksum": checksum(printed(record))})


def main() -> None:
    lines = []
    for record in map(json.loads, Path(sys.argv[1]).read_text(encoding="utf-8").splitlines()):
        if record["kind"] != "ranking" or record["pin"] or record["effort"] == "heuristic":
            continue
        best = next(filter(is_own_kernel, record["candidates"]), None)
        if best is not None and not record["problem"].startswith("backward_bias"):
            lines.append((record["problem"], reduced(record, best)))
    print(printed({"format": 1, "kind": "export", "records": len(lines)}))
    print(*(line for _, line in sorted(lines)), sep="\n")


if __name__ == "__main__":
    main()
