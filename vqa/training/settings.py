"""The settings of a training run. Importing this module does not import torch."""

import math
from dataclasses import dataclass
from typing import Literal

from vqa.errors import UserError, require_positive
from vqa.options import Device, Precision

DEFAULT_EPOCHS = 12
MIN_DEFAULT_STEPS = 300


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
    reg: tuple[float, ...] = (1e-3,)
    """Penalty strengths. Each trains one model, and the lowest held-out loss is kept."""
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
        if not self.reg or not all(0 <= value < math.inf for value in self.reg):
            raise UserError("--reg takes one or more numbers of at least 0, such as 1e-3.")
        if not 0 < self.heldout < 1:
            raise UserError(f"--heldout must lie between 0 and 1, not {self.heldout}.")
        if not 0 <= self.seed < 2**63:
            raise UserError(f"--seed must be at least 0 and below 2**63, not {self.seed}.")

    def epochs_for(self, steps_per_epoch: int) -> int:
        return self.epochs or max(DEFAULT_EPOCHS, math.ceil(MIN_DEFAULT_STEPS / steps_per_epoch))
