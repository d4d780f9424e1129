"""The HDF5 feature store: half precision, any number of regions for each image."""

from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path
from typing import Self

import h5py
import numpy as np

from vqa.errors import UserError
from vqa.regions.base import Regions

CHUNK_BYTES = 1 << 17


def write_store(path: Path, items: Iterable[tuple[str, Regions]]) -> int:
    """Append the regions of one named image after another. Return the feature dimension."""
    names, sizes, offsets = [], [], [0]
    with h5py.File(path, "w") as file:
        for name, regions in items:
            with np.errstate(over="ignore"):
                features = regions.features.astype(np.float16)
            if not np.isfinite(features).all():
                raise UserError(
                    f"The features of {name} are NaN or beyond the range of half precision. "
                    "Check the extractor's weights."
                )
            _append(file, "features", features)
            _append(file, "boxes", regions.boxes.astype(np.float32))
            names.append(name)
            sizes.append(regions.image_size)
            offsets.append(offsets[-1] + len(features))
        file.create_dataset("images", data=names, dtype=h5py.string_dtype())
        file["sizes"] = np.array(sizes, dtype=np.int32)
        file["offsets"] = np.array(offsets, dtype=np.int64)
        return int(file["features"].shape[1])


def _append(file: h5py.File, name: str, rows: np.ndarray) -> None:
    if name not in file:
        width = rows.shape[1]
        chunk = (max(1, CHUNK_BYTES // (width * rows.itemsize)), width)
        file.create_dataset(name, (0, width), rows.dtype, maxshape=(None, width), chunks=chunk)
    dataset = file[name]
    start = len(dataset)
    dataset.resize(start + len(rows), axis=0)
    dataset[start:] = rows


class FeatureStore:
    """Reads a store. Use it as a context manager."""

    def __init__(self, path: Path) -> None:
        try:
            self._file = h5py.File(path, "r")
            self._features = self._file["features"]
            spans = pairwise(self._file["offsets"][:].tolist())
            self._spans = dict(zip(self._file["images"].asstr()[:], spans, strict=True))
        except (OSError, KeyError) as error:
            raise UserError(f"{path} is missing or damaged. Prepare the set again.") from error
        self.dim = int(self._features.shape[1])

    def count(self, image: str) -> int:
        """The number of regions of an image."""
        start, end = self._spans[image]
        return int(end - start)

    def features(self, image: str) -> np.ndarray:
        """(regions, dim), float16."""
        start, end = self._spans[image]
        return self._features[start:end]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()
