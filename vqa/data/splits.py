"""Splitting by image, so that no photo lands on both sides."""

import hashlib
from collections.abc import Iterable


def set_aside(images: Iterable[str], fraction: float) -> set[str]:
    """A fixed pseudo-random share of the images: at least one, and never all.

    The choice follows from the names alone, not from their order or from a run's seed.
    """
    ranked = sorted(set(images), key=lambda name: hashlib.sha256(name.encode()).digest())
    return set(ranked[: min(max(1, round(fraction * len(ranked))), len(ranked) - 1)])
