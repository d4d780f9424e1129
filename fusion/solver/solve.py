"""The stages of a decomposition: noise level, compression, shrinkage, search, refit."""

from collections.abc import Iterator, Sequence

import numpy as np

from fusion.solver.growth import pencil, resized, strongest
from fusion.solver.noise import read_spectrum
from fusion.solver.search import Search
from fusion.solver.shrinkage import Method, penalty, shrink
from fusion.solver.sweeps import Fit, Target
from fusion.solver.terms import Terms

MIN_NOISE = 1e-7  # Relative to the root mean square of the tensor.
START_RANK = 10
SPARE_BLOCKS = 2
SPARE_SLICES = 4
MAX_START_COLUMNS = 400
MAX_REFIT_COLUMNS = 1500
PENCILS = 8


class Problem:
    """A nonzero float64 tensor, in units of about its noise level."""

    def __init__(self, tensor: np.ndarray, method: Method, seed: int) -> None:
        self.shape = i, j, k = tensor.shape[0], tensor.shape[1], tensor.shape[2]
        self._method, self._rng = method, np.random.default_rng(seed)
        peak = float(np.abs(tensor).max())
        slices = np.divide(np.moveaxis(tensor, 2, 0), peak, order="C")
        rows = slices.reshape(k, -1)
        rms = float(np.linalg.norm(rows)) / rows.size**0.5
        gram = _gram(rows)
        spectra = [read_spectrum(gram, rows.size)]
        self._blocks = spectra[0].rank
        # With few slices left over, their spectrum may be all signal: there can be more blocks.
        self._slices_suffice = self._blocks + 3 <= len(gram)
        if not self._slices_suffice:
            unfoldings = (np.moveaxis(slices, 1, 0).reshape(i, -1), slices.reshape(-1, j).T)
            spectra += [read_spectrum(_gram(matrix), rows.size) for matrix in unfoldings]
        self._columns = max(spectrum.rank for spectrum in spectra)
        noise = min(spectra, key=lambda spectrum: spectrum.upper_bound).variance ** 0.5
        # Clean data is penalised as if it had some noise, or spare columns would die too slowly.
        unit = max(min(noise, rms), rms / 4)
        self.unit = unit * peak
        rows /= unit
        min_variance = (MIN_NOISE * rms / unit) ** 2
        self.whole = self._reduced = Search(Target(slices), self.shape, 0.0, min_variance)
        self._basis = np.eye(k) if k <= i * j else None
        if (kept := self._blocks + SPARE_SLICES) < k or self._basis is None:
            vectors = np.linalg.eigh(gram)[1][:, ::-1][:, :kept]
            self._basis = vectors if k <= i * j else np.linalg.qr(rows @ vectors)[0]
            target = Target((self._basis.T @ rows).reshape(-1, i, j))
            outside = self.whole.target.rows - self._basis @ target.rows
            self._reduced = Search(
                target, self.shape, float(np.vdot(outside, outside)), min_variance
            )

    def automatic(self) -> Fit:
        """The structure that best trades error for size."""
        fits = [self._reduced.run(terms) for terms in self._starts()]
        fit = fits[best_of(self._reduced, fits)]
        terms = self._expanded(fit.terms)
        if len(terms.ranks) > self._blocks and self._reduced is not self.whole:
            fit = self.whole.run(terms)  # The compression may have cut into the extra blocks.
            terms = fit.terms
        final = self._polish(terms)
        return final._replace(converged=final.converged and fit.converged)

    def best_strength(self, strengths: Sequence[float]) -> tuple[Fit, float]:
        """The penalty alone sets the structure. Every strength starts from the same point."""
        start = self._overcomplete()
        fits = [self._polish(self._expanded(self._shrunk(start, value))) for value in strengths]
        best = best_of(self.whole, fits)
        return fits[best], strengths[best]

    def with_ranks(self, ranks: Sequence[int]) -> Fit:
        starts = [resized(self.whole.target, self.automatic().terms, ranks, self._rng)]
        starts += [Terms.random(self.shape, ranks, self._rng) for _ in range(2)]
        fits = [self.whole.refit(terms, 30) for terms in starts]
        return self._polish(min(fits, key=lambda fit: fit.error).terms)

    def within(self, max_error: float) -> Fit:
        """Cut to the fewest columns that meet the error, refit, and cut again while that helps."""
        target = self.whole.target
        goal = max_error**2 * target.energy
        terms = strongest(target, self.automatic().terms, goal)
        fit = Fit(terms, target.error(terms))
        while sum(terms.ranks) <= MAX_REFIT_COLUMNS:
            refit = self.whole.refit(terms, 20)
            fit = refit if refit.error <= goal else fit
            terms = strongest(target, fit.terms, goal)
            if sum(terms.ranks) > 0.99 * sum(fit.terms.ranks):
                break
        return fit._replace(converged=True)

    def _polish(self, terms: Terms) -> Fit:
        return self.whole.refit(terms, 500, precision=0.1)

    def _starts(self) -> Iterator[Terms]:
        yield self._shrunk(self._overcomplete(), 1.0)
        if (
            not self._slices_suffice
            and self.shape[2] > 1
            and 0 < self._columns <= min(self.shape[:2])
        ):
            search = self._reduced
            starts = [pencil(search.target, self._columns, self._rng) for _ in range(PENCILS)]
            fits = [search.refit(terms, 10) for terms in starts]
            yield min(fits, key=lambda fit: fit.error).terms

    def _overcomplete(self) -> Terms:
        blocks = self._blocks + SPARE_BLOCKS
        rank = max(1, min(START_RANK, *self.shape[:2], MAX_START_COLUMNS // blocks))
        return Terms.random(self._reduced.target.shape, [rank] * blocks, self._rng)

    def _shrunk(self, terms: Terms, strength: float) -> Terms:
        return shrink(self._reduced.target, terms, penalty(self._method, self.shape, strength))

    def _expanded(self, terms: Terms) -> Terms:
        return terms.with_factors(terms.a, terms.b, self._basis @ terms.c)


def best_of(search: Search, fits: Sequence[Fit]) -> int:
    variance = min(map(search.variance, fits))
    return int(np.argmin([search.cost(fit, variance) for fit in fits]))


def _gram(matrix: np.ndarray) -> np.ndarray:
    return matrix @ matrix.T if matrix.shape[0] <= matrix.shape[1] else matrix.T @ matrix
