"""The sampling error of an accuracy."""

from collections.abc import Sequence

import numpy as np

DRAWS = 2000


def interval(values: Sequence[float] | np.ndarray, images: Sequence[str]) -> tuple[float, float]:
    """The 95% bootstrap interval of the mean over questions.

    It resamples whole images, as questions on one image tend to fail together. For a paired
    comparison, pass the differences between two models' scores.
    """
    _, image_of = np.unique(images, return_inverse=True)
    sums, counts = np.bincount(image_of, values), np.bincount(image_of)
    generator = np.random.default_rng(0)
    draws = (generator.integers(len(sums), size=len(sums)) for _ in range(DRAWS))
    low, high = np.quantile([sums[d].sum() / counts[d].sum() for d in draws], [0.025, 0.975])
    return round(float(low), 2), round(float(high), 2)
