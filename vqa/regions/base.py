"""The interface of a region extractor."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import msgspec
import numpy as np
from PIL.Image import Image


@dataclass(frozen=True)
class Regions:
    features: np.ndarray
    """(regions, dim)"""
    boxes: np.ndarray
    """(regions, 4): x1, y1, x2, y2 in pixels of the upright photo."""
    image_size: tuple[int, int]
    """Width and height."""


class ExtractorId(msgspec.Struct, frozen=True):
    """All that decides the values of the features."""

    name: str
    weights: str
    """A fingerprint of the weights."""
    options: dict[str, int | str]

    def matches(self, other: "ExtractorId") -> bool:
        """Whether both give the same features. A model may go by another name or path."""
        return (self.weights, self.options) == (other.weights, other.options)

    def __str__(self) -> str:
        options = "".join(f"{key} {value}, " for key, value in self.options.items())
        return f"{self.name} ({options}weights {self.weights[:8]})"


class Extractor(Protocol):
    identity: ExtractorId

    def __call__(self, photos: Sequence[Image]) -> list[Regions]:
        """The regions of each RGB photo; at least one for each."""
