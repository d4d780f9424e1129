"""The penalised stage, which starts from too many blocks and columns and lets most die."""

import numpy as np

from fusion.solver import Method
from fusion.solver.sweeps import GroupLasso, Hirls, LeastSquares, Target, descend, squares
from fusion.solver.terms import Block, Terms, canonical, joined

SWEEPS_PER_ROUND = 5
MERGE_COSINE = 0.99
DEAD = 1.0  # A column that adds less than one noisy entry does to the tensor's norm.


def penalty(
    method: Method, shape: tuple[int, int, int], strength: float, noise: float
) -> LeastSquares:
    """The penalty for a noise level. The constants are empirical; the powers make it unit-free."""
    if method == "hirls":
        return Hirls(strength * 12 * sum(shape) * noise**1.8)
    return GroupLasso(strength * 3 * sum(shape) ** (5 / 6) * noise ** (5 / 3))


def shrink(target: Target, terms: Terms, rule: LeastSquares, rounds: int) -> Terms:
    terms = descend(target, terms, LeastSquares(), 1, 0).terms
    for _ in range(rounds):
        terms = _tidy(terms, rule)
        fit = descend(target, terms, rule, SWEEPS_PER_ROUND, 1e-4)
        terms = fit.terms
        if fit.converged:
            break
    return _tidy(terms, rule)


def _tidy(terms: Terms, rule: LeastSquares) -> Terms:
    """Merge blocks with collinear c, drop dead columns, and balance what is left."""
    lengths = np.sqrt(squares(terms.c))
    alive = np.sqrt(squares(terms.a) * squares(terms.b)) * lengths[terms.index] > 0.01 * DEAD
    merged: list[Block] = []
    for block, span, length in zip(terms.blocks, terms.spans, lengths, strict=True):
        if not alive[span].any():
            continue
        block = Block(length * block.a[:, alive[span]], block.b[:, alive[span]], block.c / length)
        cosines = [float(host.c @ block.c) for host in merged]
        if cosines and abs(cosines[r := int(np.abs(cosines).argmax())]) > MERGE_COSINE:
            merged[r] = joined(merged[r], block, cosines[r])
        else:
            merged.append(block)
    return terms.with_blocks(_balanced(block, rule) for block in canonical(merged, DEAD))


def _balanced(block: Block, rule: LeastSquares) -> Block:
    """Spread a canonical block's size over a, b and c so that the penalty is lowest."""
    if not block.rank:
        return block
    roots = squares(block.a) ** 0.25
    size = rule.best_c_length(float(roots.sum()))
    return Block(block.a / roots / size**0.5, block.b * roots / size**0.5, block.c * size)
