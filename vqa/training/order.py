"""The order of the questions, and all other chance in training. It follows from the step alone,
so a checkpoint needs no generator state."""

import numpy as np
import torch
from torch import Tensor


def shuffled(images: Tensor, group: int, *seed: int) -> Tensor:
    """A permutation in which up to `group` questions of one image stay together."""
    generator = np.random.default_rng(seed)
    order = generator.permutation(len(images))
    if group > 1:
        order = order[images.numpy()[order].argsort(kind="stable")]
        by_image = images.numpy()[order]
        place = np.arange(len(order)) - by_image.searchsorted(by_image)
        groups = np.cumsum(place % group == 0) - 1
        order = order[generator.permutation(groups[-1] + 1)[groups].argsort(kind="stable")]
    return torch.from_numpy(order)


def seed_dropout(device: torch.device, *seed: int) -> None:
    generator = (
        torch.cuda.default_generators[device.index or 0]
        if device.type == "cuda"
        else torch.default_generator
    )
    generator.manual_seed(int(np.random.SeedSequence(seed).generate_state(1)[0]))
