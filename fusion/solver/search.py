"""Greedy search over blocks and ranks, with least-squares refits."""

from dataclasses import dataclass

import numpy as np

from fusion.solver.moves import proposals
from fusion.solver.noise import free_parameters, structure_cost
from fusion.solver.sweeps import Fit, LeastSquares, Target, descend
from fusion.solver.terms import Terms

MAX_MOVES = 200


@dataclass(frozen=True)
class Search:
    """Minimises the squared error, in noise variances, plus the cost of the structure."""

    target: Target
    shape: tuple[int, int, int]
    """Of the whole tensor, of which `target` may hold only the leading slices."""
    outside: float
    """The energy that `target` leaves out."""
    min_variance: float
    max_variance: float = np.inf

    def variance(self, fit: Fit) -> float:
        """The noise variance that a fit's residual implies."""
        entries = int(np.prod(self.shape))
        spare = max(entries - free_parameters(self.shape, fit.terms.ranks), entries / 20)
        return min(max((fit.error + self.outside) / spare, self.min_variance), self.max_variance)

    def cost(self, fit: Fit, variance: float) -> float:
        return fit.error / variance + structure_cost(self.shape, fit.terms.ranks)

    def refit(self, terms: Terms, limit: int, precision: float = 1.0) -> Fit:
        """Least squares, until a sweep gains under `precision` noise variances."""
        entries = self.target.rows.size
        floor = self.min_variance * entries
        return descend(self.target, terms, LeastSquares(), limit, precision / entries, floor)

    def run(self, terms: Terms) -> Fit:
        fit = self.refit(terms, 100)
        for _ in range(MAX_MOVES):
            variance = self.variance(fit)
            cost = self.cost(fit, variance)
            for proposal in proposals(self.target, self.shape, fit.terms, variance):
                trial = self._try(proposal, variance, cost)
                if trial:
                    fit = self.refit(trial.terms, 100) if not trial.converged else trial
                    break
            else:
                return fit
        return fit._replace(converged=False)

    def _try(self, terms: Terms, variance: float, to_beat: float) -> Fit | None:
        """Refit in short bursts, for as long as the pace could still beat the present cost."""
        before = np.inf
        for limit in (2, 3, 8, 20, 40):
            fit = self.refit(terms, limit)
            cost = self.cost(fit, variance)
            if cost < to_beat - 1e-6:
                return fit
            if fit.converged or cost - to_beat > 3 * (before - cost):
                break
            terms, before = fit.terms, cost
        return None
