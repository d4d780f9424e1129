"""Pruning that chooses its strength anew in each round, by forward passes alone."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from fusion.btd import BTDFusion
from fusion.pruner import RankPruner


class RoundPruner(RankPruner):
    """A `RankPruner` that shrinks only at the end of each round, as much as for all its steps.

    It shrinks the layers at each strength in turn, and keeps the result with the lowest loss.

    Args:
        strengths: The strengths to compare. The weakest bounds from below how much is pruned.
        loss: Returns the model's loss as it is now, on data that is fixed within a round.
        round_steps: Optimiser steps in a round.
        options: As for `RankPruner`.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        strengths: Sequence[float],
        loss: Callable[[], float],
        *,
        round_steps: int = 5,
        **options: Any,
    ) -> None:
        if not strengths or min(strengths) < 0 or round_steps < 1:
            raise ValueError("need strengths of at least 0, and round_steps of at least 1")
        super().__init__(model, optimizer, max(strengths), **options)
        self.strengths, self.round_steps, self._loss = list(strengths), round_steps, loss
        self.chosen: list[float] = []
        """The strength that won each round so far."""

    def _penalize(self, layers: Mapping[str, BTDFusion], weight: Tensor | float) -> None:
        if self.steps % self.round_steps:
            return
        tensors = [t for layer in layers.values() for t in (*layer.parameters(), layer.live)]
        before, shrink = [tensor.clone() for tensor in tensors], super()._penalize

        def shrink_at(strength: float) -> None:
            for tensor, value in zip(tensors, before, strict=True):
                tensor.copy_(value)
            shrink(layers, weight * self.round_steps * strength / self.strength)

        def loss_at(strength: float) -> float:
            shrink_at(strength)
            return self._loss()

        self.chosen.append(min(self.strengths, key=loss_at))
        shrink_at(self.chosen[-1])

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "chosen": list(self.chosen)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self.chosen = list(state["chosen"])
