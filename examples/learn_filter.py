"""Recovers a causal filter from a signal and its filtered copy, by gradient descent."""

import faltung
import numpy as np

signal = np.random.default_rng(0).standard_normal((8, 1, 1000))
smoothed = faltung.forward(signal, np.array([[[0.25, 0.5, 0.25]]]), padding="causal")

taps = np.zeros((1, 1, 3))
for _ in range(30):
    error = faltung.forward(signal, taps, padding="causal") - smoothed
    step = -0.5 / error.size
    faltung.backward_filter(
        signal, error, taps.shape, padding="causal", alpha=step, beta=1, out=taps
    )
print(taps.ravel().round(3))
