"""What the model takes, and how a CPU avoids computing on its padding."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

PARTS = 4  # Groups join whole parts of a batch, as a bf16 product is compiled for each new shape.


class Batch(NamedTuple):
    """B questions on the device. Masks are False at padding, which comes last."""

    tokens: Tensor
    """A frozen encoder's states (B, T, dim), or ids (B, T) for an encoder in training."""
    token_mask: Tensor
    regions: Tensor
    """(images, N, dim)"""
    region_mask: Tensor
    boxes: Tensor | None = None
    """(images, N, 4): the corners, as shares of the image. Only --box-geometry needs them."""
    image_of: Tensor | None = None
    """(B,): the image of each question. None if each has its own."""
    classes: Tensor | None = None
    """(B, A): the right answers, where they are known."""
    scores: Tensor | None = None
    """(B, A): what each of those would earn."""
    aligned: Tensor | None = None
    """(images, 1 + windows, dim), for a model with aligned scores."""

    @property
    def targets(self) -> tuple[Tensor, Tensor]:
        assert self.classes is not None and self.scores is not None
        return self.classes, self.scores

    def aligned_of(self, rows: list[int]) -> Tensor | None:
        """The aligned vectors of these questions' images."""
        images = rows if self.image_of is None else self.image_of[rows]
        return None if self.aligned is None else self.aligned[images]


def padded(rows: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The rows as one tensor, and its mask."""
    lengths = torch.tensor([len(row) for row in rows])
    values = pad_sequence(list(rows), batch_first=True)
    return values, torch.arange(values.shape[1]) < lengths.unsqueeze(1)


def by_length(
    function: Callable[[Tensor | slice, int], tuple[Tensor, ...]],
    mask: Tensor,
    overhead: int,
    parts: int = PARTS,
) -> tuple[Tensor, ...]:
    """Join `function(rows, width)` over groups of rows of similar length.

    One more call is taken to cost as much as `overhead` padded places. A GPU, a compiler and an
    export get one call, as their shapes may not depend on values.
    """
    if mask.device.type != "cpu" or torch.compiler.is_compiling():
        return function(slice(None), mask.shape[1])
    lengths, order = mask.sum(1).sort(descending=True, stable=True)
    widths, sizes, wasted = [int(lengths[0])], [0], 0
    for part in lengths.chunk(parts):
        length, count = int(part[0]), len(part)
        wasted += (widths[-1] - length) * count
        if wasted > overhead:
            widths, sizes, wasted = [*widths, length], [*sizes, 0], 0
        sizes[-1] += count
    if len(widths) == 1:
        return function(slice(None), widths[0])
    results, back = map(function, order.split(sizes), widths), order.argsort()
    return tuple(torch.cat(each).index_select(0, back) for each in zip(*results, strict=True))
