"""What training records of each epoch and each strength."""

import math
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Epoch:
    """The state of a model at the end of an epoch."""

    epoch: int
    phase: str
    train_loss: float
    heldout_loss: float
    heldout_accuracy: float
    """Both are NaN if nothing is held out."""
    fusion_params: int
    ranks: dict[str, list[int]]
    seconds: float

    def __str__(self) -> str:
        layers = "".join(
            f"  {name} {len(ranks)} blocks, ranks {min(ranks)}-{max(ranks)}"
            for name, ranks in self.ranks.items()
        )
        heldout = f"  held-out {self.heldout_loss:.3f} {self.heldout_accuracy:5.1f}%"
        return (
            f"{self.epoch:3} {self.phase:5}  loss {self.train_loss:.3f}"
            f"{heldout * self.is_judged}{layers}"
            f"  {self.fusion_params:,} parameters"
        )

    @property
    def is_judged(self) -> bool:
        return not math.isnan(self.heldout_loss)

    def metrics(self) -> dict[str, float]:
        names = ("train_loss", "heldout_loss", "heldout_accuracy", "fusion_params")
        return {name: getattr(self, name) for name in names if self.is_judged or "held" not in name}


def best_epoch(history: list[Epoch]) -> Epoch:
    """The refit epoch with the lowest held-out loss. If there is none, the latest epoch."""
    refit = (epoch for epoch in history if epoch.phase == "refit" and epoch.is_judged)
    return min(refit, key=lambda epoch: epoch.heldout_loss, default=history[-1])


def label(reg: float | None) -> str:
    return "budget" if reg is None else f"reg {reg:g}"


@dataclass(frozen=True)
class Calibration:
    temperature: float
    choice_weights: list[float]
    hint_weights: list[float]
    """Empty for a model without hints."""


@dataclass(frozen=True)
class Candidate:
    reg: float | None
    """None if a budget steered the strength."""
    start_size: int
    """Fusion parameters before pruning."""
    history: list[Epoch]
    stopped: str | None = None
    """Why it was cut short, if it was."""
    finished: bool = True
    """False if it diverged before its shapes were final. It then cannot be chosen."""
    rounds: list[float] = field(default_factory=list)
    """With --select round, the strength that won each round."""
    epochs: int = 0
    """The length of its schedule."""
    calibration: Calibration | None = None
    seed: int | None = None
    """None unless several are trained."""
    is_final: bool = False
    """Whether it repeats the chosen one with the held-out questions fitted too."""
    start_ranks: dict[str, list[int]] = field(default_factory=dict)
    """Each layer's ranks before pruning."""

    @property
    def name(self) -> str:
        own = "final" if self.is_final else "budget" if self.reg is None else f"reg-{self.reg!r}"
        return own if self.seed is None else f"seed-{self.seed}/{own}"

    @property
    def best(self) -> Epoch:
        """The epoch whose weights were kept."""
        return best_epoch(self.history)

    def summary(self) -> dict[str, Any]:
        return {
            "reg": self.reg,
            "heldout_loss": self.best.heldout_loss if self.best.is_judged else None,
            "heldout_accuracy": self.best.heldout_accuracy if self.best.is_judged else None,
            "fusion_params": self.best.fusion_params,
            "columns": sum(map(sum, self.best.ranks.values())),
            "epoch": self.best.epoch,
            "epochs": self.epochs,
            "temperature": self.calibration.temperature if self.calibration else 1.0,
            "train_seconds": self.history[-1].seconds,
            "stopped": self.stopped,
        }


@dataclass(frozen=True)
class Outcome:
    """What came of one seed."""

    trained: list[Candidate]
    chosen: Candidate | None
    """None if no candidate finished."""
    final: Candidate | None
