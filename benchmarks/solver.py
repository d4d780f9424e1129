"""`decompose` on planted tensors: exact structure, error, and time beside the textbook method."""

import statistics
import time
from collections.abc import Callable, Sequence

import cyclopts
import numpy as np
import tensorly
from tensorly.tenalg import khatri_rao

from fusion import decompose

Shape = tuple[int, int, int]
# A shape, its ranks, and its signal-to-noise ratios in dB.
PROBLEMS: dict[str, tuple[Shape, Callable[[np.random.Generator], list[int]], tuple[int, ...]]] = {
    "large": ((60, 50, 55), lambda rng: rng.integers(2, 10, 5).tolist(), (5, 10, 15, 20)),
    "small": ((18, 18, 10), lambda rng: [8, 6, 4], (10, 15, 20)),
    "few-slices": ((30, 30, 3), lambda rng: [4, 3, 3, 2, 2], (20,)),
    "few-slices-narrow": ((10, 10, 3), lambda rng: [4, 3, 3, 2, 2], (30,)),
    "huge": ((150, 150, 100), lambda rng: rng.integers(2, 16, 10).tolist(), (10,)),
}
app = cyclopts.App(default_parameter=cyclopts.Parameter(consume_multiple=True))


def planted(
    shape: Shape, ranks: Sequence[int], snr: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
    """A noisy tensor, the clean one, and its Gaussian factors."""
    widths = sum(ranks), sum(ranks), len(ranks)
    a, b, c = (rng.standard_normal(size) for size in zip(shape, widths, strict=True))
    clean = tensorly.cp_to_tensor((None, [a, b, c.repeat(ranks, axis=1)]))
    noise = rng.standard_normal(shape)
    noise *= np.linalg.norm(clean) / np.linalg.norm(noise) * 10 ** (-snr / 20)
    return clean + noise, clean, [a, b, c]


def textbook(
    tensor: np.ndarray, factors: Sequence[np.ndarray], ranks: Sequence[int], strength: float
) -> np.ndarray:
    """HIRLS as its paper states it, with explicit Khatri-Rao products. At strength 0 it is ALS.

    It stops when the error changes by under 1e-5 of itself, or after 200 sweeps.
    """
    (a, b, c), index = factors, np.repeat(np.arange(len(ranks)), ranks)
    unfolded = [tensorly.unfold(tensor, mode) for mode in range(3)]
    starts, error = np.cumsum([0, *ranks[:-1]]), np.inf

    def solve(mode: int, design: np.ndarray) -> np.ndarray:
        columns = np.sqrt((a**2).sum(0) + (b**2).sum(0) + 1e-12)
        blocks = (np.bincount(index, columns) + (c**2).sum(0) + 1e-12) ** -0.5
        weights = np.diag(blocks if mode == 2 else blocks[index] / columns)
        return np.linalg.solve(
            design.T @ design + strength * weights, (unfolded[mode] @ design).T
        ).T

    for _ in range(200):
        a = solve(0, khatri_rao([b, c[:, index]]))
        b = solve(1, khatri_rao([a, c[:, index]]))
        spans = [slice(start, start + rank) for start, rank in zip(starts, ranks, strict=True)]
        matrices = np.column_stack([(a[:, span] @ b[:, span].T).ravel() for span in spans])
        c = solve(2, matrices)
        before, error = error, np.linalg.norm(unfolded[2] - c @ matrices.T)
        if abs(before - error) < 1e-5 * error:
            break
    return (matrices @ c.T).reshape(tensor.shape)


@app.command
def recovery(
    problems: tuple[str, ...] = ("large", "small"), trials: int = 100, seed: int = 2027
) -> None:
    """Count exact structures, and compare the error with that of ALS started from the truth."""
    print("| Shape | dB | Method | Exact | Same if scaled | Error ratio | Worst | Time |")
    for shape, draw_ranks, ratios in map(PROBLEMS.__getitem__, problems):
        for snr in ratios:
            rows: dict[str, list[tuple]] = {"hirls": [], "agl": []}
            for trial in range(trials):
                rng = np.random.default_rng([seed, snr, trial])
                ranks = sorted(draw_ranks(rng), reverse=True)
                tensor, clean, factors = planted(shape, ranks, snr, rng)
                ideal = np.linalg.norm(textbook(tensor, factors, ranks, 0) - clean)
                for method, row in rows.items():
                    start = time.perf_counter()
                    found = decompose(tensor, method)
                    seconds = time.perf_counter() - start
                    same = decompose(tensor * (1e-3, 1e3)[trial % 2], method).ranks == found.ranks
                    ratio = np.linalg.norm(found.to_tensor() - clean) / ideal
                    row.append((found.ranks == ranks, same, ratio, seconds))
            for method, row in rows.items():
                exact, same, ratio, seconds = np.transpose(row)
                print(
                    f"| {shape} | {snr} | {method} | {exact.sum():.0f}/{trials} | {same.sum():.0f} "
                    f"| {ratio.mean():.3f} | {ratio.max():.3f} "
                    f"| {1000 * np.median(seconds):.0f} ms |",
                    flush=True,
                )


@app.command
def speed(trials: int = 5, seed: int = 2028) -> None:
    """Time both methods, and the textbook iteration from R = L = 10 with the true noise level."""
    shape, draw_ranks, ratios = PROBLEMS["large"]
    print("| dB | Textbook | hirls | Speed-up | agl | Speed-up |")
    for snr in ratios:
        times = []
        for trial in range(trials):
            rng = np.random.default_rng([seed, snr, trial])
            tensor, clean, _ = planted(shape, draw_ranks(rng), snr, rng)
            strength = 0.1 * 10 * ((shape[0] + shape[1]) * 10 + shape[2]) * np.std(tensor - clean)
            start = planted(shape, [10] * 10, snr, rng)[2]
            marks = [time.perf_counter()]
            textbook(tensor, start, [10] * 10, strength)
            marks.append(time.perf_counter())
            for method in ("hirls", "agl"):
                decompose(tensor, method)
                marks.append(time.perf_counter())
            times.append(1000 * np.diff(marks))
        slow, *ours = map(statistics.median, zip(*times, strict=True))
        cells = " | ".join(f"{ms:.0f} ms | {slow / ms:.1f}" for ms in ours)
        print(f"| {snr} | {slow:.0f} ms | {cells} |", flush=True)


if __name__ == "__main__":
    app()
