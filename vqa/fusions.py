"""The fusion layers of the answer model, and the hook for plugging in others."""

from collections.abc import Callable
from typing import Literal

from torch import Tensor, nn

from fusion import BlockFusion, BTDFusion
from vqa.training.settings import ModelSettings

Role = Literal["attention", "classifier"]
FusionFactory = Callable[[Role, tuple[int, int], int, ModelSettings], nn.Module]
"""Builds the layer for a role from its input sizes, its output size and the model's settings.

The attention layer maps (B, 1, I) and (B, N, J) to (B, N, K); the classifier maps (B, I) and
(B, J) to (B, K).
"""


class BlockAttention(nn.Module):
    """BLOCK's attention: a fusion to 1,000 values, then a perceptron to one for each glimpse."""

    def __init__(self, fusion: BlockFusion, glimpses: int) -> None:
        super().__init__()
        self.fusion = fusion
        self.hidden = nn.Linear(fusion.output_dim, 512)
        self.output = nn.Linear(512, glimpses)

    def forward(self, question: Tensor, regions: Tensor) -> Tensor:
        return self.output(self.fusion.forward_through(self.hidden, question, regions).relu())


def is_builtin(layer: nn.Module) -> bool:
    """Whether it is known to do the same operations in every step."""
    return type(layer) in (BTDFusion, BlockFusion, BlockAttention)


def builtin_fusion(
    role: Role, input_dims: tuple[int, int], output_dim: int, settings: ModelSettings
) -> nn.Module:
    """The layer that `settings.fusion` names."""
    attends = role == "attention"
    if settings.fusion == "btd":
        blocks = settings.attention_blocks if attends else settings.blocks
        return btd_layer(role, input_dims, output_dim, settings, [settings.rank] * blocks)
    if attends:
        fusion = BlockFusion(input_dims, 1000, *settings.block_attention_sizes, dropout_input=0.1)
        return BlockAttention(fusion, output_dim)
    return BlockFusion(input_dims, output_dim, *settings.block_sizes, dropout_input=0.1)


def btd_layer(
    role: Role,
    input_dims: tuple[int, int],
    output_dim: int,
    settings: ModelSettings,
    ranks: list[int],
) -> BTDFusion:
    attends = role == "attention"
    return BTDFusion(
        input_dims,
        output_dim,
        rank=ranks,
        normalize=not attends or settings.normalize_attention,
        bias_scales=(4.0, 16.0) if attends else (10.0, 40.0),
    )
