"""Pruning of blocks and ranks during training."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fusion.btd import BTDFusion
from fusion.merging import merge_and_rebalance
from fusion.optimizer_view import MOMENTA, SECOND_MOMENTS, OptimizerView
from fusion.penalties import PENALTIES, PenaltyName
from fusion.replay import Replay
from fusion.schedule import Schedule
from fusion.tensors import as_rows, row_norms, sum_by_block

DEAD = 1e-3  # A column is dead below this share of the layer's largest |a| |b| |c|.
FLOOR = 0.03  # The penalty never shrinks the rows of a layer's largest column below this length.


class LayerCollapseWarning(UserWarning):
    """The strength would have removed a whole layer."""


class RankPruner:
    """Lowers the number and the ranks of the blocks of every `BTDFusion` in a model.

    Call `step()` after each optimiser step. The penalty does not enter the loss.

    Args:
        model: A layer, or any module that contains layers.
        optimizer: The Adam, AdamW or SGD that trains them. Layers that it lacks are left alone.
        strength: Higher prunes more, and 0 prunes nothing.
        total_steps: The planned number of steps, which sets the `Schedule` and scales the
            strength.
        penalty: "reweighted", "group-lasso" or "hirls".
        layer_scales: Multiples of the strength for the layers in these modules. The default is 1.
        broadcast: In data-parallel training, a function that overwrites a tensor with rank 0's.
            It runs before each compaction, so that all ranks keep the same shapes.
        cuda_graph: Launch the penalty of each layer as one CUDA graph. It needs layers on a GPU,
            and Adam or AdamW with `fused=True`.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        strength: float = 1e-3,
        *,
        total_steps: int,
        penalty: PenaltyName = "reweighted",
        layer_scales: Mapping[nn.Module, float] | None = None,
        broadcast: Callable[[Tensor], object] | None = None,
        cuda_graph: bool = False,
    ) -> None:
        scales = layer_scales or {}
        if not all(0 <= value < math.inf for value in (strength, *scales.values())):
            raise ValueError("strength and layer_scales must be finite and not negative")
        if total_steps < 1:
            raise ValueError(f"total_steps must be at least 1, not {total_steps}")
        if penalty not in PENALTIES:
            raise ValueError(f"penalty must be one of {', '.join(PENALTIES)}, not {penalty!r}")
        self.strength = strength
        self.penalty = penalty
        self.schedule = Schedule(total_steps)
        self.steps = 0
        self._optimizer, self._broadcast = OptimizerView(optimizer), broadcast
        self._layers = {
            name or "the layer": layer
            for name, layer in model.named_modules()
            if isinstance(layer, BTDFusion)
            and all(self._optimizer.group_of(factor[0]) for factor in layer.factors)
        }
        if strength and not self._layers:
            raise ValueError("the model has no BTDFusion whose factors this optimiser trains")
        on_gpu = all(layer.a.is_cuda for layer in self._layers.values())
        if cuda_graph and not (on_gpu and self._optimizer.is_fused_adam):
            raise ValueError("cuda_graph needs layers on a GPU, and Adam or AdamW with fused=True")
        self._replays = {name: Replay(cuda_graph) for name in self._layers}
        within = {inner: scale for outer, scale in scales.items() for inner in outer.modules()}
        scales = {**within, **scales}
        self._scales = {name: scales.get(layer, 1.0) for name, layer in self._layers.items()}
        self._held = {name: torch.tensor(False) for name in self._layers}

    @property
    def phase(self) -> str:
        """That of the last step: "ramp", "prune" or "refit"."""
        return self.schedule.phase(self.steps)

    @torch.no_grad()
    def step(self) -> bool:
        """Shrink and mask, and at a few scheduled steps compact. Return whether shapes changed."""
        self.steps += 1
        stepped = self._optimizer.take_step()
        strength = self.schedule.weight(self.strength, self.steps)
        if not strength:
            return False
        layers = {
            name: layer
            for name, layer in self._layers.items()
            if self._scales[name] and layer.a.requires_grad
        }
        if isinstance(stepped, Tensor) or stepped:
            self._penalize(layers, strength * stepped)
        if not self.schedule.compacts(self.steps):
            return False
        for name, layer in layers.items():
            # A diverged layer is left for the caller to notice by its loss.
            if not layer.normalize and all(p.isfinite().all() for p in layer.parameters()):
                merge_and_rebalance(layer, self._optimizer)
                self._shrink(layer, 0.0, 0.0, 0.0, 0.0)
            if self.steps == self.schedule.last_pruning_step and self._held[name]:
                warnings.warn(
                    f"The penalty would have removed all of {name}, which keeps "
                    f"{sum(layer.ranks)} of its columns. If the layer matters, lower the strength.",
                    LayerCollapseWarning,
                    stacklevel=3,
                )
        return self.compact()

    @torch.no_grad()
    def compact(self) -> bool:
        """Remove masked columns and empty blocks now. Return whether shapes changed."""
        changed = False
        for layer in self._layers.values():
            self._share(layer)
            columns = layer.live.nonzero().squeeze(1)
            blocks, index = layer.block_index[columns].unique(return_inverse=True)
            if (len(columns), len(blocks)) == (len(layer.a), len(layer.c)):
                continue
            for factor, rows in zip(layer.factors, (columns, columns, blocks), strict=True):
                for parameter in factor:
                    self._optimizer.keep_rows(parameter, rows)
            layer.block_index, layer.live = index, layer.live[columns]
            changed = True
        return changed

    def _share(self, layer: BTDFusion) -> None:
        """Sums on a GPU round differently each time, so the ranks' layers can drift apart."""
        if self._broadcast is None:
            return
        for tensor in self._tensors(layer, *MOMENTA, *SECOND_MOMENTS):
            self._broadcast(tensor.detach())

    def _tensors(self, layer: BTDFusion, *keys: str) -> Iterator[Tensor]:
        """Those of the layer, and these parts of their state in the optimiser."""
        for parameter in layer.parameters():
            yield from (parameter, *self._optimizer.state(parameter, keys))
        yield from layer.buffers()

    def _penalize(self, layers: Mapping[str, BTDFusion], weight: Tensor | float) -> None:
        for name, layer in layers.items():
            self._held[name] = self._replays[name](
                partial(self._shrink, layer),
                self._tensors(layer, *SECOND_MOMENTS, "step"),
                weight * self._scales[name],
                *map(self._optimizer.rate, layer.factors),
            )

    def _shrink(self, layer: BTDFusion, strength: Tensor | float, *rates: Tensor | float) -> Tensor:
        """One step of the penalty, without leaving the device. Return whether FLOOR held it."""
        index = layer.block_index
        norms = [row_norms(factor) for factor in layer.factors]
        norms[0], norms[1] = norms[0] * layer.live, norms[1] * layer.live
        steps = [size * strength for size in map(self._optimizer.step_sizes, layer.factors, rates)]
        keep = PENALTIES[self.penalty](norms, steps, index)

        def sizes(rows: list[Tensor]) -> Tensor:
            return rows[0] * rows[1] * rows[2][index]

        best = sizes(norms).argmax(0, keepdim=True)
        held = []
        for share, norm, row in zip(keep, norms, (best, best, index[best]), strict=True):
            least = (FLOOR / norm[row]).clamp_max(1)
            held.append(share[row] < least)
            share[row] = torch.maximum(share[row], least)
        after = sizes([norm * share for norm, share in zip(norms, keep, strict=True)])
        layer.live &= ~(after < DEAD * after.max())
        live_blocks = sum_by_block(layer.live.to(after.dtype), index, len(layer.c)) > 0
        masks = (layer.live, layer.live, live_blocks)
        for factor, share, mask in zip(layer.factors, keep, masks, strict=True):
            for parameter in factor:
                as_rows(parameter).mul_((share * mask).unsqueeze(1))
        return torch.cat(held).any()

    def state_dict(self) -> dict[str, Any]:
        """The place in the schedule. Masks and structure are in the model's own state."""
        return {
            "steps": self.steps,
            "total_steps": self.schedule.total_steps,
            "strength": self.strength,
            "penalty": self.penalty,
            "scales": dict(self._scales),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if set(state["scales"]) != set(self._layers):
            raise ValueError(
                f"the state is for the layers {list(state['scales'])}, not {list(self._layers)}"
            )
        self.steps, self.schedule = state["steps"], Schedule(state["total_steps"])
        self.strength, self.penalty = state["strength"], state["penalty"]
        self._scales = dict(state["scales"])
