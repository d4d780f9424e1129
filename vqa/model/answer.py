"""The answer model: text, region embedding, cells, pooling and classifier."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fusion import BlockFusion, BTDFusion
from fusion.tensors import dropout
from vqa.model import parts
from vqa.model.aligned import AlignedScores
from vqa.model.batch import Batch, by_length
from vqa.model.hints import Hints, masked_mean
from vqa.model.loss import Loss
from vqa.model.settings import ModelSettings
from vqa.model.stages import Pooling, RegionEmbedding, TextStage
from vqa.model.text.encoder import TextEncoder

Role = Literal["attention", "classifier"]
FusionFactory = Callable[[Role, tuple[int, int], int, ModelSettings], nn.Module]
"""Builds the layer for a role from its input sizes, its output size and the model's settings.

The attention layer maps (B, 1, I) and (B, N, J) to (B, N, K); the classifier maps (B, I) and
(B, J) to (B, K).
"""
REGION_OVERHEAD = 1000
CHOICE_WEIGHTS = {
    "log probability": 1.0,
    "log prior": 0.0,
    "unknown": -9.0,
    "likeness to the model's answers": 2.0,
    "the same, if unknown": 2.0,
    "named in the question": 0.0,
    "whole photo": 0.0,
    "best window": 0.0,
    "whole photo, if unknown": 0.5,
    "best window, if unknown": 0.5,
}
"""What speaks for one of a question's choices, and how much before any are seen in training."""


def uncalibrated() -> dict[str, Tensor]:
    weights = torch.tensor(list(CHOICE_WEIGHTS.values()))
    return {"temperature": torch.ones(()), "choice_weights": weights}


class Output(NamedTuple):
    logits: Tensor
    """(B, answers), in at least float32."""
    attention: Tensor
    """(B, glimpses, N)"""


class AnswerModel(nn.Module):
    """Maps a batch of questions and regions to one logit for each answer."""

    prior: Tensor
    temperature: Tensor
    """Divides the logits. It is 1 until the trained model is calibrated."""
    choice_weights: Tensor

    def __init__(
        self,
        token_dim: int,
        region_dim: int,
        answers: int,
        settings: ModelSettings,
        fusion: FusionFactory,
        aligned_dim: int = 0,
    ) -> None:
        super().__init__()
        self.settings = settings
        self.loss: Loss = parts.find("losses", settings.loss)()
        self.encoder: TextEncoder | None = None
        """Only a text encoder in training is part of the model."""
        self.text = TextStage(token_dim, settings)
        self.embedding = RegionEmbedding(region_dim, settings)
        hidden, dim = settings.hidden_dim, self.embedding.dim
        self.cells = nn.ModuleList(
            parts.find("cells", name)(dim, settings) for name in settings.cell_names
        )
        heads = settings.glimpses + settings.sums
        self.pooling = Pooling(fusion("attention", (hidden, dim), heads, settings), dim, settings)
        self.classifier = fusion("classifier", (hidden, heads * dim), answers, settings)
        self.aligned = AlignedScores(aligned_dim, answers, settings) if aligned_dim else None
        self.hints: Hints | None = None
        """Only a model whose training has ended has them."""
        self.register_buffer("prior", torch.zeros(answers))
        for name, value in uncalibrated().items():
            self.register_buffer(name, value)

    def forward(self, batch: Batch) -> Output:
        states = self.token_states(batch)
        question = self.text(*states)  # (B, hidden)
        mask = batch.region_mask if batch.image_of is None else batch.region_mask[batch.image_of]

        def look(rows: Tensor | slice, width: int) -> tuple[Tensor, Tensor]:
            asked, present = question[rows], mask[rows, :width]
            regions = self._embedded(batch, rows, width)  # (rows, width, dim)
            for cell in self.cells:
                regions = regions + cell(asked, regions, present)
            pooled, attention = self.pooling(asked, regions, present)
            return pooled, F.pad(attention, (0, mask.shape[1] - width))

        pooled, attention = by_length(look, mask, REGION_OVERHEAD)
        pooled = dropout(pooled, self.settings.dropout or 0.0, self.training)
        logits = self.classifier(question, pooled) + self.prior
        if self.aligned:
            logits = logits + self.aligned(question, batch.aligned, batch.image_of)
        if self.hints:
            logits = self.hints(logits, *states, self.photos(batch))
        return Output(logits if self.training else logits / self.temperature, attention)

    def token_states(self, batch: Batch) -> tuple[Tensor, Tensor]:
        if batch.tokens.is_floating_point():
            return batch.tokens, batch.token_mask
        assert self.encoder is not None
        return self.encoder.encode(batch.tokens, batch.token_mask)

    def photos(self, batch: Batch) -> Tensor:
        """The mean region of each question's image."""
        means = masked_mean(batch.regions, batch.region_mask, self.prior.dtype)
        return means if batch.image_of is None else means[batch.image_of]

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        self.hints = Hints().to(self.prior) if f"{prefix}hints.weights" in state else None
        super()._load_from_state_dict(state, prefix, *args)

    def _embedded(self, batch: Batch, rows: Tensor | slice, width: int) -> Tensor:
        """The regions of these questions. An image that several share is embedded once."""
        images, image_of = rows, batch.image_of
        if image_of is not None and isinstance(rows, Tensor):
            images, image_of = image_of[rows].unique(return_inverse=True)
        boxes = None if batch.boxes is None else batch.boxes[images, :width]
        regions = self.embedding(batch.regions[images, :width], boxes)
        return regions if image_of is None else regions.index_select(0, image_of)

    @property
    def fusion_layers(self) -> list[nn.Module]:
        in_cells = (m for m in self.cells.modules() if isinstance(m, BTDFusion | BlockFusion))
        return [*in_cells, self.pooling.attention, self.classifier]

    @property
    def fusion_params(self) -> int:
        return sum(p.numel() for layer in self.fusion_layers for p in layer.parameters())

    @property
    def ranks(self) -> dict[str, list[int]]:
        """The rank of each live block, for each block-term layer."""
        return {
            name.removeprefix("pooling.").removesuffix(".fusion"): module.ranks
            for name, module in self.named_modules()
            if isinstance(module, BTDFusion)
        }

    @property
    def graph_safe(self) -> bool:
        """Whether each layer that a factory made declares that a CUDA graph may replay it."""
        layers = (self.pooling.attention, self.classifier)
        return all(vars(type(layer)).get("graph_safe") for layer in layers)
