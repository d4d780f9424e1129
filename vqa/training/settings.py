"""The settings of a training run. Importing this module does not import torch."""

import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

import msgspec

from vqa.errors import UserError, require_positive
from vqa.files import read_text
from vqa.options import Device, Precision

DEFAULT_EPOCHS = 12
MIN_DEFAULT_STEPS = 300
STARTER_DEFAULTS = {"dropout": 0.1}  # Its 38,575 questions on drawn shapes do not overfit.


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    text_encoder: str = "sentence-transformers/all-MiniLM-L6-v2"
    """A Hugging Face text model, by name or as a folder. It stays frozen."""
    answers: int = 3000
    """The number of most frequent answers to choose among."""
    fusion: Literal["btd", "block"] = "btd"
    """btd prunes itself. block is BLOCK's layer, whose sizes are set by hand."""
    blocks: int = 512
    """Blocks of the classifier at the start."""
    attention_blocks: int = 16
    """Blocks of the attention layer at the start."""
    rank: int = 5
    """The rank of every block at the start."""
    glimpses: int = 2
    """Attention maps over the regions."""
    hidden_dim: int = 512
    """Size of the projected question."""
    dropout: float = 0.3
    """Dropout on the glimpses and in the classifier. The question gets half of it."""
    block_sizes: tuple[int, int, int] = (1600, 18, 15)
    """With --fusion block: the classifier's mm_dim, chunks and rank."""
    block_attention_sizes: tuple[int, int, int] = (1600, 18, 15)
    """With --fusion block: the attention layer's mm_dim, chunks and rank."""

    def __post_init__(self) -> None:
        require_positive(
            answers=self.answers,
            blocks=self.blocks,
            attention_blocks=self.attention_blocks,
            rank=self.rank,
            glimpses=self.glimpses,
            hidden_dim=self.hidden_dim,
        )
        if not 0 <= self.dropout < 1:
            raise UserError(f"--dropout must be at least 0 and below 1, not {self.dropout}.")
        for mm_dim, chunks, rank in (self.block_sizes, self.block_attention_sizes):
            if not 1 <= chunks <= mm_dim or rank < 1:
                raise UserError(
                    "--block-sizes and --block-attention-sizes need 1 <= chunks <= mm_dim and "
                    f"rank >= 1, not {mm_dim} {chunks} {rank}."
                )


@dataclass(frozen=True, kw_only=True)
class TrainSettings:
    reg: tuple[float | Literal["auto"], ...] = (1e-3,)
    """Penalty strengths, or auto. Each trains one model, and the best on held-out data is kept."""
    select: Literal["loss", "accuracy"] = "loss"
    """The held-out figure that decides between strengths."""
    tolerance: float = 0.0
    """Keep the smallest model that is within this much of the best figure."""
    penalty: Literal["reweighted", "group-lasso", "hirls"] = "reweighted"
    """The penalty that prunes blocks and ranks."""
    epochs: int | None = None
    """Passes over the training data. Default: 12, or enough for 300 steps on a small set."""
    batch_size: int = 150
    """Questions in each step."""
    lr: float = 2e-3
    """Adam's highest learning rate."""
    patience: int = 3
    """Stop after this many refit epochs without a lower held-out loss."""
    heldout: float = 0.1
    """The share of training images set aside for early stopping and selection."""
    seed: int = 0
    """Seeds the initial weights, dropout and the order of the questions."""
    device: Device = "auto"
    """Where to train; auto takes CUDA if there is one."""
    precision: Precision = "auto"
    """auto is bf16 where the hardware has it."""

    def __post_init__(self) -> None:
        require_positive(
            epochs=self.epochs, batch_size=self.batch_size, lr=self.lr, patience=self.patience
        )
        numbers = all(not isinstance(value, str) and 0 <= value < math.inf for value in self.reg)
        if not (self.reg and numbers) and self.reg != ("auto",):
            raise UserError("--reg takes either auto, or numbers of at least 0 such as 1e-3.")
        if not 0 <= self.tolerance < math.inf:
            raise UserError(f"--tolerance must be at least 0, not {self.tolerance}.")
        if not 0 < self.heldout < 1:
            raise UserError(f"--heldout must lie between 0 and 1, not {self.heldout}.")
        if not 0 <= self.seed < 2**63:
            raise UserError(f"--seed must be at least 0 and below 2**63, not {self.seed}.")

    def epochs_for(self, questions: int) -> int:
        steps_per_epoch = math.ceil(questions / self.batch_size)
        return self.epochs or max(DEFAULT_EPOCHS, math.ceil(MIN_DEFAULT_STEPS / steps_per_epoch))


def write_settings(path: Path, data: Path, settings: TrainSettings, model: ModelSettings) -> None:
    """A file for `vqa train --config`."""
    values = {"data": str(data.resolve()), **asdict(settings), **asdict(model)}
    flags = {name.replace("_", "-"): value for name, value in values.items() if value is not None}
    path.write_bytes(msgspec.toml.encode(flags))


def read_settings(path: Path) -> dict[str, Any]:
    """The values in a TOML file by the names of their flags. Paths in it start at the file."""
    try:
        values = msgspec.toml.decode(read_text(path))
    except (msgspec.DecodeError, RecursionError) as error:
        raise UserError(f"--config {path} is not a TOML file: {error}") from error
    flags = {name.lower().replace("_", "-"): value for name, value in values.items()}
    for name in {"data", "out"} & flags.keys():
        flags[name] = str(path.parent / str(flags[name]))
    return flags
