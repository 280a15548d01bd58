"""Linear models fitted by Newton's method."""

from collections.abc import Sequence

import numpy as np

_RIDGE = 0.02
_SOFTMAX_STEPS = (0.3, 0.3, 0.7, 0.7, 1, 1, 1, 1)
_LOGISTIC_STEP_COUNT = 15


def fit_softmax(cases: Sequence[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """Return the weights that maximize the likelihood that evidence ranks first.

    Each case has its signals, with a column per candidate, and each candidate's share of the evidence.
    """
    weights = np.zeros(len(cases[0][0]))
    for step in _SOFTMAX_STEPS:
        gradient, hessian = _RIDGE * weights, _RIDGE * np.eye(len(weights))
        for signals, shares in cases:
            odds = np.exp(weights @ signals)
            probabilities = odds / odds.sum()
            centered_signals = signals - (signals @ probabilities)[:, None]
            gradient -= centered_signals @ shares
            hessian += shares.sum() * (centered_signals * probabilities) @ centered_signals.T
        weights -= step * np.linalg.solve(hessian, gradient)
    return weights


def fit_logistic(features: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the weights of a logistic regression of `labels` on the rows of `features`."""
    weights = np.zeros(features.shape[1])
    for _ in range(_LOGISTIC_STEP_COUNT):
        probabilities = 1 / (1 + np.exp(-features @ weights))
        hessian = (features.T * probabilities * (1 - probabilities)) @ features + _RIDGE * np.eye(
            len(weights)
        )
        weights -= np.linalg.solve(hessian, features.T @ (probabilities - labels) + _RIDGE * weights)
    return weights
