"""The stages of a decomposition: noise level, compression, shrinkage, search, refit."""

from collections.abc import Iterator, Sequence

import numpy as np
from threadpoolctl import ThreadpoolController

from fusion.solver import Method
from fusion.solver.growth import grown, pencil, resized, trimmed
from fusion.solver.noise import read_spectrum
from fusion.solver.search import Search
from fusion.solver.shrinkage import penalty, shrink
from fusion.solver.sweeps import CANCELLATION, Target
from fusion.solver.terms import Fit, Terms, smaller_gram

MIN_NOISE = 1e-7  # Relative to the root mean square of the tensor.
# Clean data is penalised as if it had this much noise, or spare columns would die too slowly.
LEAST_NOISE = 0.25
LEAST_NOISE_BEFORE_SEARCH = 0.6  # The search restores what a harsher penalty removes.
START_RANK = 10
SPARE_BLOCKS = 2
SPARE_SLICES = 3
MAX_START_COLUMNS = 400
MAX_REFIT_COLUMNS = 1500
MAX_PENCIL_COLUMNS = 100
PENCILS = 8

# NumPy and SciPy each bring a pool of threads, and on these small matrices the two fight.
BLAS = ThreadpoolController().select(user_api="blas")


class Problem:
    """A nonzero float64 tensor, in units of about its noise level."""

    def __init__(self, tensor: np.ndarray, method: Method, seed: int) -> None:
        self.shape = i, j, k = tensor.shape[0], tensor.shape[1], tensor.shape[2]
        self._method, self._rng = method, np.random.default_rng(seed)
        peak = max(float(tensor.max()), -float(tensor.min()))
        slices = np.moveaxis(np.divide(tensor, peak, order="C"), 2, 0)
        rows = slices.reshape(k, -1)  # A view, so scaling it scales the slices.
        values, vectors = np.linalg.eigh(smaller_gram(rows))
        spectra = [read_spectrum(values, rows.size)]
        self._blocks = spectra[0].rank
        # With few slices left over, their spectrum may be all signal: there can be more blocks.
        self._slices_suffice = self._blocks + 3 <= len(values)
        if not self._slices_suffice:
            for matrix in (np.moveaxis(slices, 1, 0).reshape(i, -1), slices.reshape(-1, j)):
                spectra.append(read_spectrum(np.linalg.eigvalsh(smaller_gram(matrix)), rows.size))
        self._columns = max(spectrum.rank for spectrum in spectra)
        noise = min(spectra, key=lambda spectrum: spectrum.upper_bound).variance ** 0.5
        rms = (float(values.sum()) / rows.size) ** 0.5
        unit = max(min(noise, rms), rms * LEAST_NOISE)
        self._harshness = max(1.0, rms * LEAST_NOISE_BEFORE_SEARCH / unit)
        self.unit = unit * peak
        rows /= unit
        min_variance = (MIN_NOISE * rms / unit) ** 2
        whole = Target(slices)
        self.whole = Search(whole, self.shape, 0.0, min_variance)
        # Most of the work is done on the few mixes of slices that hold the signal.
        vectors = vectors[:, ::-1][:, : self._blocks + SPARE_SLICES]
        self._basis = vectors.copy() if k <= i * j else np.linalg.qr(rows @ vectors)[0]
        reduced = Target((self._basis.T @ rows).reshape(-1, i, j))
        if (outside := whole.energy - reduced.energy) < CANCELLATION * whole.energy:
            outside = float(np.linalg.norm(rows - self._basis @ reduced.rows)) ** 2
        self._reduced = Search(reduced, self.shape, outside, min_variance)

    def automatic(self) -> Fit:
        """The structure that best trades error for size."""
        fits = list(self._searches())
        fit = fits[best_of(self._reduced, fits)]
        terms = self._expanded(fit.terms)
        if len(terms.ranks) > self._blocks and self._basis.shape[1] < self.shape[2]:
            fit = self.whole.run(terms)  # The compression may have cut into the extra blocks.
            terms = fit.terms
        final = self._polish(terms)
        return final._replace(converged=final.converged and fit.converged)

    def best_strength(self, strengths: Sequence[float]) -> tuple[Fit, float]:
        """The penalty alone sets the structure. Every strength starts from the same point."""
        start = self._overcomplete(2 * START_RANK)
        rules = (penalty(self._method, self.shape, value, noise=1.0) for value in strengths)
        shrunk = (shrink(self._reduced.target, start, rule, rounds=60) for rule in rules)
        fits = [self._polish(self._expanded(terms)) for terms in shrunk]
        best = best_of(self.whole, fits)
        return fits[best], strengths[best]

    def with_ranks(self, ranks: Sequence[int]) -> Fit:
        starts = [resized(self.whole.target, self.automatic().terms, ranks, self._rng)]
        starts += [Terms.random(self.shape, ranks, self._rng) for _ in range(2)]
        fits = [self.whole.refit(terms, 30) for terms in starts]
        return self._polish(min(fits, key=lambda fit: fit.error).terms)

    def within(self, max_error: float) -> Fit:
        """Grow the automatic structure until it meets the error, then drop what is not needed."""
        target, terms = self.whole.target, self.automatic().terms
        goal, count = max_error**2 * target.energy, 1
        while (error := target.error(terms)) > goal:
            terms = grown(target, terms, count)
            count += 1 + count // 8
            if sum(terms.ranks) <= MAX_REFIT_COLUMNS:
                terms = self.whole.refit(terms, 10).terms
            if target.error(terms) >= error:  # Stalled: take the exact fit, and trim that.
                terms = grown(target, terms)
                break
        terms = trimmed(target, terms, goal)
        return Fit(terms, target.error(terms))

    def _polish(self, terms: Terms) -> Fit:
        return self.whole.refit(terms, 200, precision=0.5)

    def _searches(self) -> Iterator[Fit]:
        """A quick attempt, and others where that one is known to get stuck."""
        search, narrow = self._reduced, min(self.shape[:2])

        def attempt(rank: int, noise: float, rounds: int) -> Fit:
            rule = penalty(self._method, self.shape, 1.0, noise)
            return search.run(shrink(search.target, self._overcomplete(rank), rule, rounds))

        yield (first := attempt(START_RANK, self._harshness, rounds=8))
        ranks = first.terms.ranks
        if first.converged and ranks and (sum(ranks) >= narrow or max(ranks) > START_RANK):
            yield attempt(max(START_RANK, max(ranks) + 3), 1.0, rounds=16)
        few_columns = 0 < self._columns <= min(narrow, MAX_PENCIL_COLUMNS)
        if not self._slices_suffice and self.shape[2] > 1 and few_columns:
            starts = [pencil(search.target, self._columns, self._rng) for _ in range(PENCILS)]
            fits = [search.refit(terms, 10) for terms in starts]
            yield search.run(min(fits, key=lambda fit: fit.error).terms)

    def _overcomplete(self, rank: int) -> Terms:
        blocks = self._blocks + SPARE_BLOCKS
        rank = max(1, min(rank, *self.shape[:2], MAX_START_COLUMNS // blocks))
        return Terms.random(self._reduced.target.shape, [rank] * blocks, self._rng)

    def _expanded(self, terms: Terms) -> Terms:
        return terms.with_factors(terms.a, terms.b, self._basis @ terms.c)


def best_of(search: Search, fits: Sequence[Fit]) -> int:
    variance = min(map(search.variance, fits))
    return int(np.argmin([search.cost(fit, variance) for fit in fits]))
