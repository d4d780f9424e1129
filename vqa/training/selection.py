"""Which strengths to train, and which model to keep. Both see held-out figures only."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from vqa.training.loop import Epoch
from vqa.training.settings import TrainSettings

AUTO_START, AUTO_STEPS = 1e-3, 5
CLEAR_GAP = {"loss": 0.02, "accuracy": 1.0}


@dataclass(frozen=True)
class Candidate:
    reg: float
    start_size: int
    """Fusion parameters before pruning."""
    best: Epoch
    """The epoch whose weights were kept."""
    history: list[Epoch]

    @property
    def name(self) -> str:
        return f"reg-{self.reg!r}"

    def summary(self) -> dict[str, Any]:
        return {
            "reg": self.reg,
            "heldout_loss": self.best.heldout_loss,
            "heldout_accuracy": self.best.heldout_accuracy,
            "fusion_params": self.best.fusion_params,
            "columns": sum(map(sum, self.best.ranks.values())),
            "epoch": self.best.epoch,
            "train_seconds": self.history[-1].seconds,
        }


def select(candidates: Sequence[Candidate], settings: TrainSettings) -> Candidate:
    """The best by `settings.select`, or the smallest within `settings.tolerance` of it."""
    gaps = _gaps(candidates, settings)
    close = [n for n, gap in enumerate(gaps) if gap <= settings.tolerance + 1e-9]
    return candidates[min(close, key=lambda n: (candidates[n].best.fusion_params, gaps[n]))]


def strengths(finished: Sequence[Candidate], settings: TrainSettings) -> Iterator[float]:
    """The strengths to train. The caller adds each result to `finished` before asking again.

    "auto" doubles the strength until a model is clearly worse than the best, as stronger runs are
    the cheaper ones. If the first stays the best, it then halves that while this helps.
    """
    if settings.reg != ("auto",):
        yield from dict.fromkeys(map(float, settings.reg))
        return
    for step in range(AUTO_STEPS + 1):
        yield AUTO_START * 2**step
        if _gaps(finished, settings)[-1] > settings.tolerance + CLEAR_GAP[settings.select]:
            break
    for step in range(1, AUTO_STEPS + 1):
        weakest = 0 if step == 1 else -1
        if _gaps(finished, settings)[weakest] > 0:
            break
        yield AUTO_START / 2**step


def _gaps(candidates: Sequence[Candidate], settings: TrainSettings) -> list[float]:
    """How far each candidate is behind the best."""
    figures = [
        c.best.heldout_loss if settings.select == "loss" else -c.best.heldout_accuracy
        for c in candidates
    ]
    return [figure - min(figures) for figure in figures]
