"""The other fusions that papers compare with, as factories for the answer model."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fusion import BTDFusion
from vqa.fusions import builtin_fusion
from vqa.model.answer import AnswerModel, FusionFactory


class Mutan(nn.Module):
    """Tucker fusion whose core has slices of low rank (Ben-Younes et al., ICCV 2017)."""

    def __init__(
        self, input_dims: tuple[int, int], output_dim: int, core: int = 360, rank: int = 10
    ) -> None:
        super().__init__()
        self.x, self.y = (
            nn.Sequential(
                nn.Linear(size, core),
                nn.Tanh(),
                nn.Linear(core, rank * core),
                nn.Unflatten(-1, (rank, core)),
            )
            for size in input_dims
        )
        self.output = nn.Linear(core, output_dim)

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return self.output((self.x(x) * self.y(y)).sum(-2))


class CountSketch(nn.Module):
    """Adds each input value, with a fixed random sign, to a fixed random bucket."""

    def __init__(self, input_dim: int, buckets: int) -> None:
        super().__init__()
        self.buckets = buckets
        self.register_buffer("bucket", torch.randint(buckets, (input_dim,)))
        self.register_buffer("sign", torch.randint(2, (input_dim,)) * 2.0 - 1)

    def forward(self, x: Tensor) -> Tensor:
        signed = x * self.sign
        sketch = signed.new_zeros(*x.shape[:-1], self.buckets)
        return sketch.scatter_add(-1, self.bucket.expand_as(signed), signed)


class Mcb(nn.Module):
    """Compact bilinear pooling: a count sketch of the outer product (Fukui et al., EMNLP 2016)."""

    def __init__(self, input_dims: tuple[int, int], output_dim: int, buckets: int = 16000) -> None:
        super().__init__()
        self.x, self.y = (CountSketch(size, buckets) for size in input_dims)
        self.output = nn.Linear(buckets, output_dim)

    def sketch(self, x: Tensor, y: Tensor) -> Tensor:
        spectrum = torch.fft.rfft(self.x(x)) * torch.fft.rfft(self.y(y))
        return torch.fft.irfft(spectrum, n=self.x.buckets)

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        z = self.sketch(x, y)
        # The same root and length as BTDFusion, so that one learning rate suits both.
        return self.output(8 * F.normalize(z * (z.abs() + 0.01).rsqrt(), dim=-1))


class ConcatMlp(nn.Module):
    """A perceptron on the concatenated inputs, with its first layer applied to each in turn."""

    def __init__(
        self, input_dims: tuple[int, int], output_dim: int, hidden: int = 1024, dropout: float = 0.3
    ) -> None:
        super().__init__()
        self.input_dims = input_dims
        self.hidden = nn.Linear(sum(input_dims), hidden)
        self.output = nn.Sequential(nn.ReLU(), nn.Dropout(dropout), nn.Linear(hidden, output_dim))

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        for_x, for_y = self.hidden.weight.split(self.input_dims, dim=1)
        return self.output(F.linear(x, for_x, self.hidden.bias) + F.linear(y, for_y))


class QuestionOnly(ConcatMlp):
    """The same perceptron, blind to the image."""

    def __init__(self, input_dims: tuple[int, int], output_dim: int, **options: float) -> None:
        super().__init__((input_dims[0], 0), output_dim, **options)

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return super().forward(x, y[..., :0])


def blind() -> AbstractContextManager[object]:
    """Within this, the hints do not see the image either."""
    return patch.object(AnswerModel, "photos", lambda _, b: b.token_mask[:, :1].float() * 0)


def mlb(input_dims: tuple[int, int], output_dim: int, blocks: int = 1200) -> BTDFusion:
    return BTDFusion(input_dims, output_dim, blocks, rank=1, normalize=False)


def mfb(input_dims: tuple[int, int], output_dim: int, blocks: int = 1000) -> BTDFusion:
    return BTDFusion(input_dims, output_dim, blocks, rank=5, dropout=0.1)


def factory(layer: Callable[..., nn.Module], **attention_options: float) -> FusionFactory:
    """Uses `layer` in both roles, and passes it the options for attention, which is smaller."""

    def build(role, input_dims, output_dim, settings):
        return layer(input_dims, output_dim, **(attention_options if role == "attention" else {}))

    return build


def start_at(model: AnswerModel, ranks: dict[str, list[int]]) -> None:
    """Give a new model's layers the structure that a pruned model ended with."""
    layers = (module for module in model.modules() if isinstance(module, BTDFusion))
    for layer, sizes in zip(layers, ranks.values(), strict=True):
        names = ("normalize", "bias_scales", "gain")
        options = {name: getattr(layer, name) for name in names}
        small = BTDFusion(layer.input_dims, layer.output_dim, rank=sizes, **options)
        layer.load_state_dict(small.state_dict())


FACTORIES: dict[str, FusionFactory] = {
    "btd": builtin_fusion,
    "mlb": factory(mlb, blocks=256),
    "mfb": factory(mfb, blocks=64),
    "mutan": factory(Mutan, core=128, rank=5),
    "mcb": factory(Mcb, buckets=2048),
    "concat": factory(ConcatMlp, hidden=256, dropout=0.0),
    "question-only": factory(QuestionOnly, hidden=1, dropout=0.0),
}
