"""Starting points that are built from the data."""

from bisect import bisect_left
from collections.abc import Sequence

import numpy as np

from fusion.solver.sweeps import Target, squares
from fusion.solver.terms import Block, Terms, canonical, from_matrix


def pool(target: Target, terms: Terms) -> list[Block]:
    """Canonical blocks of full rank that add up to the target exactly.

    The given blocks come first, each with its share of the residual. New ones take the rest.
    """
    blocks = [canonical(block, floor=-1.0) for block in terms.blocks]
    c = terms.with_blocks(blocks).c
    residual = target.residual(terms)
    shares = np.linalg.pinv(c, rcond=0.1) @ residual if blocks else residual[:0]
    directions, values, rows = np.linalg.svd(residual - c @ shares, full_matrices=False)
    count = int((values > 1e-9 * target.energy**0.5).sum())
    matrices = [*(terms.with_blocks(blocks).matrices() + shares), *(values[:, None] * rows)[:count]]
    return [
        from_matrix(matrix.reshape(target.shape[:2]), direction)
        for matrix, direction in zip(matrices, [*c.T, *directions.T[:count]], strict=True)
    ]


def strongest(target: Target, terms: Terms, error: float) -> Terms:
    """The fewest columns of the pool that leave at most this squared error, found by bisection."""
    blocks = pool(target, terms)
    owners = np.concatenate([np.full(block.rank, r) for r, block in enumerate(blocks)])
    owners = owners[np.argsort(-np.concatenate([squares(b.a) for b in blocks]), kind="stable")]

    def first(count: int) -> Terms:
        ranks = np.bincount(owners[:count], minlength=len(blocks))
        return terms.with_blocks(map(Block.truncated, blocks, ranks))

    counts = range(len(owners))
    return first(bisect_left(counts, True, key=lambda n: target.error(first(n)) <= error))


def resized(target: Target, terms: Terms, ranks: Sequence[int], rng: np.random.Generator) -> Terms:
    """Blocks of the given ranks, cut from the pool. The largest rank chooses first."""
    blocks, chosen = pool(target, terms), []
    for rank in sorted(ranks, reverse=True):
        # A little noise keeps columns that have nothing to explain from being singular.
        a, b, c = Terms.random(target.shape, [rank], rng).blocks[0]
        block = Block(1e-6 * a, 1e-6 * b, c)
        if blocks := [other for other in blocks if other.rank >= rank]:
            best = blocks.pop(int(np.argmax([squares(b.a)[rank - 1] for b in blocks])))
            block = Block(best.a[:, :rank] + block.a, best.b[:, :rank] + block.b, best.c)
            if best.rank > rank:
                c = best.c + 0.1 * c / np.linalg.norm(c)
                blocks.append(Block(best.a[:, rank:], best.b[:, rank:], c))
        chosen.append(block)
    return terms.with_blocks(chosen)


def pencil(target: Target, columns: int, rng: np.random.Generator) -> Terms:
    """Single columns from the eigenvectors of one mix of slices against another.

    Without noise, and with at most min(I, J) columns in all, this finds the columns of every
    block, however few the slices are.
    """
    slices = target.rows.reshape(-1, *target.shape[:2])
    u, v = (
        np.linalg.eigh(np.tensordot(slices, slices, (axes, axes)))[1][:, -columns:]
        for axes in ((0, 2), (0, 1))
    )
    cores = u.T @ slices @ v
    first, second = np.tensordot(rng.standard_normal((2, len(cores))), cores, 1)
    values, vectors = np.linalg.eig(first @ np.linalg.pinv(second))
    a = np.where(values.imag < 0, vectors.imag, vectors.real)  # A real basis for complex pairs.
    rows = (np.linalg.pinv(a) @ cores).swapaxes(0, 1)  # Each is close to c outer b.
    c, sizes, b = np.linalg.svd(rows, full_matrices=False)
    return Terms(u @ a, v @ (sizes[:, 0] * b[:, 0].T), c[:, :, 0].T, (1,) * columns)
