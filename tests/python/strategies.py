"""What the Hypothesis tests share."""

import torch
from hypothesis import given, settings


def check_examples(check, strategy, device, *arguments):
    """Calls `check` with each seeded example last. A GPU gets fewer: it compiles for each."""

    @settings(max_examples=30 if device == "cuda" else 150, deadline=None, derandomize=True)
    @given(strategy)
    def run(example):
        check(device, *arguments, example)

    run()


def whole_tensor(*shape):
    return torch.randint(
        -2, 3, shape, dtype=torch.float64, generator=torch.Generator().manual_seed(sum(shape))
    )


def calls_on(engine):
    totals = engine.statistics()
    return totals.selections + totals.cache_hits
