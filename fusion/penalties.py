"""Structured penalties, each as the closed-form step that follows an optimiser step.

A penalty takes the row lengths of A, B and C, and for each row its step size times the strength.
It returns the number that each row is multiplied by. Dead rows have length zero.
"""

from collections.abc import Callable, Sequence
from typing import Literal

import torch
from torch import Tensor

from fusion.tensors import sum_by_block

PenaltyName = Literal["reweighted", "group-lasso", "hirls"]
Penalty = Callable[[Sequence[Tensor], Sequence[Tensor], Tensor], list[Tensor]]
TINY = 1e-12


def group_lasso(norms: Sequence[Tensor], steps: Sequence[Tensor], index: Tensor) -> list[Tensor]:
    """Soft thresholding for sum |a_l| + sum |b_l| + sum |c_r| (Goulart et al., 2020)."""
    return [
        (1 - step / norm.clamp_min(TINY)).clamp_min(0)
        for norm, step in zip(norms, steps, strict=True)
    ]


def reweighted(norms: Sequence[Tensor], steps: Sequence[Tensor], index: Tensor) -> list[Tensor]:
    """The group lasso with weights mean(g) / g: it spares strong columns and presses weak ones."""
    columns, blocks = _weights(torch.hypot(norms[0], norms[1])), _weights(norms[2])
    return group_lasso(norms, [steps[0] * columns, steps[1] * columns, steps[2] * blocks], index)


def hirls(norms: Sequence[Tensor], steps: Sequence[Tensor], index: Tensor) -> list[Tensor]:
    """One IRLS step for sum_r sqrt(sum_l g_rl + |c_r|^2) (Rontogiannis et al., 2020)."""
    g = torch.hypot(norms[0], norms[1])
    blocks = (sum_by_block(g, index, len(norms[2])) + norms[2].square() + TINY).rsqrt()
    columns = blocks[index] / (2 * g.clamp_min(TINY))
    weights = (columns, columns, blocks)
    return [1 / (1 + step * weight) for step, weight in zip(steps, weights, strict=True)]


def _weights(lengths: Tensor) -> Tensor:
    live_mean = lengths.sum() / lengths.count_nonzero().clamp_min(1)
    return live_mean / lengths.clamp_min(TINY)


PENALTIES: dict[str, Penalty] = {
    "reweighted": reweighted,
    "group-lasso": group_lasso,
    "hirls": hirls,
}
