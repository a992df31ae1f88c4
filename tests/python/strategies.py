"""What the Hypothesis tests share."""

import torch
from hypothesis import HealthCheck, settings

seeded = settings(
    max_examples=150,
    deadline=None,
    derandomize=True,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)


def whole_tensor(*shape):
    return torch.randint(
        -2, 3, shape, dtype=torch.float64, generator=torch.Generator().manual_seed(sum(shape))
    )
