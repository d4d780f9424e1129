"""`decompose`: the rank-(Lr, Lr, 1) decomposition of a given tensor."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, get_args

import numpy as np
import torch

from fusion.solver import Method
from fusion.solver.terms import Fit, Terms, canonical

if TYPE_CHECKING:
    from tensorly.cp_tensor import CPTensor

MAX_ENTRIES = 2**28


@dataclass(frozen=True)
class Decomposition:
    """A sum of blocks (a[:, block] @ b[:, block].T) outer c[:, r], in falling order of rank.

    The factors are of the tensor's own kind: NumPy arrays, or torch tensors on its device.
    """

    a: Any
    """(I, sum(ranks)). A block's columns are orthogonal, and carry its singular values."""
    b: Any
    """(J, sum(ranks)). A block's columns are orthonormal."""
    c: Any
    """(K, blocks), with columns of length 1."""
    ranks: list[int]
    relative_error: float
    """The norm of the residual over the norm of the tensor."""
    noise: float
    """The standard deviation of the white noise that would leave this residual."""
    converged: bool
    """Whether the search and the last least-squares fit ended before their limits."""
    sweeps: int
    """Of the last least-squares fit."""
    strength: float | None
    """The strength that was given, or chosen from those given."""

    def to_tensor(self) -> Any:
        shape = len(self.a), len(self.b), len(self.c)
        stack = torch.stack if isinstance(self.a, torch.Tensor) else np.stack
        ends = np.cumsum([0, *self.ranks]).tolist()
        # The last span is empty, so that there is a matrix to stack even without blocks.
        spans = map(slice, ends, [*ends[1:], None])
        matrices = stack([self.a[:, span] @ self.b[:, span].T for span in spans])[:-1]
        return (matrices.reshape(len(self.ranks), shape[0] * shape[1]).T @ self.c.T).reshape(shape)

    def to_cp(self) -> CPTensor:
        """The same tensor in TensorLy's CP form, for TensorLy's active backend."""
        import tensorly

        index = np.repeat(np.arange(len(self.ranks)), self.ranks).tolist()
        factors = [self.a, self.b, self.c[:, index]]
        if not index:  # CP needs a component.
            factors = [factor.sum(1)[:, None] for factor in factors]
        if isinstance(self.a, torch.Tensor) and tensorly.get_backend() != "pytorch":
            factors = [_to_numpy(factor) for factor in factors]
        factors = [f if tensorly.is_tensor(f) else tensorly.tensor(f) for f in factors]
        return tensorly.cp_tensor.CPTensor((None, factors))

    def __repr__(self) -> str:
        return (
            f"Decomposition(ranks={self.ranks}, relative_error={self.relative_error:.3g}, "
            f"noise={self.noise:.3g}, converged={self.converged})"
        )


def decompose(
    tensor: Any,
    method: Method = "hirls",
    *,
    ranks: Sequence[int] | None = None,
    strength: float | Sequence[float] | None = None,
    max_error: float | None = None,
    seed: int = 0,
) -> Decomposition:
    """Write an I x J x K tensor as a sum of blocks (Ar @ Br.T) outer cr, of ranks Lr.

    By default it finds the number of blocks and every rank, taking what is left to be white
    noise. At most one of `ranks`, `strength` and `max_error` may be given.

    Args:
        tensor: A real three-way NumPy array or torch tensor. The work is done on the CPU, in
            float64, and gradients do not flow through it.
        method: The penalty that lowers the ranks: "hirls" (hierarchical IRLS) or "agl"
            (alternating group lasso).
        ranks: Fit blocks of exactly these ranks.
        strength: Let the penalty alone decide, at this multiple of its usual weight. Of several
            strengths, the result that best trades error for size is kept.
        max_error: Add blocks and columns until the relative error is at most this.
        seed: Seeds the starting point.
    """
    from fusion.solver.solve import BLAS, Problem  # `import fusion` does not wait for SciPy.

    data = _checked(tensor)
    strengths = None if strength is None else np.atleast_1d(strength).astype(float).tolist()
    _check_options(data.shape, method, ranks, strengths, max_error)
    if not data.any():
        sizes = tuple(ranks or ())
        terms = Terms.random(data.shape, sizes, np.random.default_rng(seed))
        zero = terms.with_factors(0 * terms.a, terms.b, terms.c)
        return _result(tensor, Fit(zero, 0.0), 0.0, 0.0, 0.0, None)
    with BLAS.limit(limits=1):
        problem, chosen = Problem(data, method, seed), None
        if strengths is not None:
            fit, chosen = problem.best_strength(strengths)
        elif ranks is not None:
            fit = problem.with_ranks([int(rank) for rank in ranks])
        elif max_error is not None:
            fit = problem.within(max_error)
        else:
            fit = problem.automatic()
    error = math.sqrt(fit.error / problem.whole.target.energy)
    noise = problem.unit * math.sqrt(problem.whole.variance(fit))
    return _result(tensor, fit, problem.unit, error, noise, chosen)


def _to_numpy(tensor: torch.Tensor) -> np.ndarray:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


def _checked(tensor: Any) -> np.ndarray:
    if np.ma.is_masked(tensor):
        raise ValueError("the tensor has masked entries; decompose needs them all")
    data = _to_numpy(tensor) if isinstance(tensor, torch.Tensor) else np.asarray(tensor)
    if data.ndim != 3 or not data.size:
        raise ValueError(f"need a three-way tensor with entries, not one of shape {data.shape}")
    if data.size > MAX_ENTRIES:
        raise ValueError(f"the tensor has {data.size:,} entries; the limit is {MAX_ENTRIES:,}")
    if data.dtype.kind not in "biuf":
        raise ValueError(f"need a tensor of real numbers, not of {data.dtype}")
    if not np.isfinite(data).all():
        first = tuple(np.argwhere(~np.isfinite(data))[0].tolist())
        raise ValueError(f"the tensor has NaN or infinite entries, the first at {first}")
    return data.astype(np.float64, copy=False)


def _check_options(
    shape: tuple[int, ...],
    method: str,
    ranks: Sequence[int] | None,
    strengths: list[float] | None,
    max_error: float | None,
) -> None:
    if method not in get_args(Method):
        raise ValueError(f"method must be 'hirls' or 'agl', not {method!r}")
    if sum(option is not None for option in (ranks, strengths, max_error)) > 1:
        raise ValueError("give at most one of ranks, strength and max_error")
    allowed = range(1, min(shape[:2]) + 1)
    if ranks is not None and not (
        np.ndim(ranks) == 1 and len(ranks) and all(r in allowed for r in ranks)
    ):
        raise ValueError(
            f"ranks must list one rank from 1 to {allowed[-1]} for each block: {ranks}"
        )
    if strengths is not None and not (strengths and all(0 < s < math.inf for s in strengths)):
        raise ValueError(f"strength must be one or more numbers above zero, not {strengths}")
    if max_error is not None and not 1e-6 <= max_error < 1:
        raise ValueError(f"max_error must be at least 1e-6 and below 1, not {max_error}")


def _result(
    tensor: Any, fit: Fit, unit: float, error: float, noise: float, strength: float | None
) -> Decomposition:
    blocks = canonical(fit.terms.blocks)
    blocks.sort(key=lambda block: (-block.rank, -np.linalg.norm(block.a)))
    terms = fit.terms.with_blocks(blocks)

    def convert(factor: np.ndarray) -> Any:
        if isinstance(tensor, torch.Tensor):
            dtype = torch.float64 if tensor.dtype == torch.float64 else torch.float32
            return torch.tensor(factor, dtype=dtype, device=tensor.device)
        return factor.astype(np.float32) if getattr(tensor, "dtype", None) == np.float32 else factor

    a, b, c = map(convert, (unit * terms.a, terms.b, terms.c))
    return Decomposition(
        a, b, c, list(terms.ranks), error, noise, fit.converged, fit.sweeps, strength
    )
