"""Intervals and paired tests over cases."""

import warnings
from collections.abc import Sequence

import numpy as np

from pqnet.evaluation.summary import Summary

RESAMPLES = 2000


def score_table(summary: Summary, metric: str = "Dice") -> np.ndarray:
    """(cases in order of name, classes), NaN where a class was not scored."""
    cases = sorted(summary.cases, key=lambda case: case.case)
    return np.array([[case.metrics.get(name, {}).get(metric, np.nan) for name in summary.classes] for case in cases])


def interval(scores: np.ndarray) -> tuple[float, float, float]:
    """The mean over cases and then classes, and its 95% bootstrap interval over cases."""
    draws = np.random.default_rng(0).multinomial(len(scores), np.full(len(scores), 1 / len(scores)), RESAMPLES)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # a resample may lack a class
        means = np.nanmean(draws @ np.nan_to_num(scores) / (draws @ np.isfinite(scores)), 1)
        low, high = np.nanpercentile(means, [2.5, 97.5])
        return float(np.nanmean(np.nanmean(scores, 0))), float(low), float(high)


def paired_p(first: Sequence[float] | np.ndarray, second: Sequence[float] | np.ndarray) -> float:
    """Wilcoxon's signed-rank test, two-sided."""
    from scipy.stats import wilcoxon

    differences = np.nan_to_num(np.subtract(first, second))
    return float(wilcoxon(differences).pvalue) if differences.any() else 1.0
