"""The settings of a training run. Importing this module does not import torch."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal

from cyclopts import Parameter

from vqa.support.errors import UserError, require_positive
from vqa.support.flags import require_choices, require_not_negative
from vqa.support.options import Device, Precision

Tracker = Literal["tensorboard", "wandb", "mlflow", "trackio", "comet_ml", "aim", "clearml"]


@dataclass(frozen=True, kw_only=True)
class TrainSettings:
    reg: tuple[float | Literal["auto"], ...] = (1e-3,)
    """Penalty strengths, or auto. Each trains one model, and the best on held-out data is kept."""
    budget: int | None = None
    """In place of --reg: the most fusion parameters to end with. One run prunes to that size."""
    select: Literal["loss", "accuracy", "round"] = "loss"
    """The held-out figure that decides. round trains one model, and decides every few steps."""
    exhaustive: bool = False
    """Train every strength to its end, clear losers too."""
    tolerance: float = 0.0
    """Keep the smallest model that is within this much of the best figure."""
    penalty: Literal["reweighted", "group-lasso", "hirls"] = "reweighted"
    """The penalty that prunes blocks and ranks."""
    epochs: int | None = None
    """The most passes over the training data. Default: by the set's size."""
    batch_size: int | None = None
    """Questions in each step. Default: by the set's size."""
    lr: float = 2e-3
    """Adam's highest learning rate."""
    weight_decay: float = 0.0
    """AdamW's weight decay."""
    text_lr: float = 0.0
    """That of the text encoder. 0 keeps it frozen, so each distinct question is encoded once."""
    group: int | None = None
    """Questions of one image that stay together. Default: 1, or 8 if features exceed 1.5 GiB."""
    train_on: tuple[str, ...] = ("train",)
    """The splits to train on. For a leaderboard entry: train val."""
    patience: int = 3
    """After this many epochs without a gain on held-out data, stop, or start a shorter run."""
    heldout: float | None = None
    """The share of training images set aside to choose by, or 0 for none.
    Default: the val split if a test split is reported, else a share by the set's size."""
    fit_heldout: Annotated[bool | None, Parameter(negative="--no-fit-heldout")] = None
    """After the choice, train once more on all questions. Default: by the set's size."""
    hints: Annotated[bool | None, Parameter(negative="--no-hints")] = None
    """After training, add each answer's mean question and mean photo as evidence.
    Default: by the set's size."""
    init: str | None = None
    """A run folder to start from. Its model gets the new answers, and room to grow."""
    seed: int = 0
    """Seeds the initial weights, dropout and the order of the questions."""
    seeds: int = 1
    """Train this many models, with seeds from --seed up. They answer together."""
    device: Device = "auto"
    """Where to train; auto takes CUDA if there is one."""
    precision: Precision = "auto"
    """auto is bf16 where the hardware has it."""
    accumulate: int = 1
    """Pass each batch in this many parts, to save memory."""
    compile: bool = False
    """Compile the answer model with torch.compile, again after each change of shapes."""
    checkpoint_seconds: float = 120.0
    """Time between checkpoints."""
    track: tuple[Tracker, ...] = ()
    """Also send the metrics of each epoch to these trackers."""

    def __post_init__(self) -> None:
        require_choices(self)
        require_positive(
            budget=self.budget,
            epochs=self.epochs,
            batch_size=self.batch_size,
            lr=self.lr,
            patience=self.patience,
            group=self.group,
            seeds=self.seeds,
            accumulate=self.accumulate,
        )
        numbers = all(not isinstance(value, str) and 0 <= value < math.inf for value in self.reg)
        if not (self.reg and numbers) and self.reg != ("auto",):
            raise UserError("--reg takes either auto, or numbers of at least 0 such as 1e-3.")
        if self.budget and self.reg != TrainSettings.reg:
            raise UserError("--budget finds the strength by itself, so it cannot go with --reg.")
        if self.select == "round" and (self.reg == ("auto",) or len(set(self.reg)) < 2):
            raise UserError("--select round needs two or more strengths in --reg.")
        require_not_negative(
            tolerance=self.tolerance,
            text_lr=self.text_lr,
            weight_decay=self.weight_decay,
            checkpoint_seconds=self.checkpoint_seconds,
        )
        if not self.train_on:
            raise UserError("--train-on needs a split, such as train.")
        if self.batch_size and self.accumulate > self.batch_size:
            raise UserError("--accumulate cannot exceed --batch-size.")
        if self.heldout is not None and not 0 <= self.heldout < 1:
            raise UserError(f"--heldout must be at least 0 and below 1, not {self.heldout}.")
        if not 0 <= self.seed < 2**63:
            raise UserError(f"--seed must be at least 0 and below 2**63, not {self.seed}.")

    @property
    def part_size(self) -> int:
        """The most questions in one forward pass."""
        assert self.batch_size
        return math.ceil(self.batch_size / self.accumulate)
