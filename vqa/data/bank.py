"""Padded batches of standardised regions: from memory when they fit, else from the store."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from vqa.data.store import FeatureStore

CPU_BUDGET_BYTES = 2 << 30
MEAN_SAMPLE = 4096


def mean_region(store: FeatureStore, images: Sequence[str]) -> Tensor:
    """The mean over the regions of at most MEAN_SAMPLE evenly spaced images."""
    sample = images[:: -(-len(images) // MEAN_SAMPLE)]
    total = sum(torch.from_numpy(store.features(image)).float().sum(0) for image in sample)
    return torch.as_tensor(total) / sum(map(store.count, sample))


def standardize(features: np.ndarray, mean: Tensor) -> Tensor:
    """Centre each region and scale it to unit variance. Half precision, on `mean`'s device."""
    centred = torch.from_numpy(features).to(mean.device).float().sub_(mean)
    return F.layer_norm(centred, mean.shape).half()


class RegionBank:
    """The regions of the given images, which it addresses by their place in that list."""

    def __init__(self, store: FeatureStore, images: Sequence[str], mean: Tensor) -> None:
        self._store, self._images, self.mean = store, images, mean
        self._counts = torch.tensor([store.count(image) for image in images])
        self._starts = self._counts.cumsum(0) - self._counts
        self._resident = None
        budget = torch.cuda.mem_get_info(mean.device)[0] // 2 if mean.is_cuda else CPU_BUDGET_BYTES
        if 2 * int(self._counts.sum()) * store.dim <= budget:
            self._resident = self._read(torch.arange(len(images)))

    def batch(self, images: Tensor) -> tuple[Tensor, Tensor | None]:
        """Features (B, N, dim), and a mask (B, N) that is False at padding, if there is any."""
        if self._resident is None:
            distinct, place = images.unique(return_inverse=True)
            source = self._read(distinct)
            starts = (self._counts[distinct].cumsum(0) - self._counts[distinct])[place]
        else:
            source, starts = self._resident, self._starts[images]
        counts = self._counts[images].unsqueeze(1)
        places = torch.arange(int(counts.max()))
        mask = places < counts
        rows = (starts.unsqueeze(1) + places * mask).to(source.device)
        features = source.index_select(0, rows.flatten()).unflatten(0, rows.shape)
        return features, None if mask.all() else mask.to(source.device)

    def _read(self, images: Tensor) -> Tensor:
        """The regions of these images, one after another."""
        counts = self._counts[images].tolist()
        regions = self.mean.new_empty(sum(counts), self._store.dim, dtype=torch.float16)
        for image, part in zip(images.tolist(), regions.split(counts), strict=True):
            part.copy_(standardize(self._store.features(self._images[image]), self.mean))
        return regions
