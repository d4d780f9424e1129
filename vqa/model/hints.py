"""Evidence for each answer that is averaged from the training questions, not learned by descent.

A few examples are enough for an average, so it tells most about rare answers.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

NEUTRAL_WEIGHTS = {
    "the model's logit": 1.0,
    "log frequency": 0.0,
    "likeness to the answer's mean question": 0.0,
    "log frequency among similar questions": 0.0,
    "likeness to the answer's mean photo, in outline": 0.0,
    "the same, in detail": 0.0,
    "named in the question": 0.0,
    "the same, if such questions tend to name their answer": 0.0,
}
GROUP_SHARPNESS = 20.0
LEAST_NAMING = 0.4  # The cosine of a token with an answer from which it counts as naming it.
LEAST_LENGTH = 0.3  # Whitened vectors have a length of about 1. Rounding noise must stay short.


class _Tables(nn.Module):
    """Its buffers take their shapes from what is stored in them, or loaded."""

    def __init__(self, *names: str) -> None:
        super().__init__()
        for name in names:
            self.register_buffer(name, torch.empty(0))

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        for name, buffer in self.named_buffers(recurse=False):
            buffer.resize_(state.get(prefix + name, buffer).shape)
        super()._load_from_state_dict(state, prefix, *args)


class Space(_Tables):
    """Whitened vectors of length 1, and one such vector for each answer."""

    mean: Tensor
    basis: Tensor
    answers: Tensor

    def __init__(self) -> None:
        super().__init__("mean", "basis", "answers")

    def forward(self, vectors: Tensor) -> Tensor:
        return F.normalize((vectors - self.mean) @ self.basis, dim=-1, eps=LEAST_LENGTH)


class Hints(_Tables):
    """Replaces the logits by a weighted sum of the evidence that `NEUTRAL_WEIGHTS` lists."""

    weights: Tensor
    log_frequency: Tensor
    groups: Tensor
    """The centres of groups of similar questions."""
    group_answers: Tensor
    """(groups, answers): the share of each answer in a group."""
    naming: Tensor
    """Maps a question to how much more than usual such questions name their answer."""

    def __init__(self) -> None:
        super().__init__("weights", "log_frequency", "groups", "group_answers", "naming")
        self.question, self.token, self.outline, self.detail = Space(), Space(), Space(), Space()

    def forward(self, *inputs: Any) -> Tensor:
        """The arguments are those of `evidence`."""
        pairs = zip(self.weights, self.evidence(*inputs), strict=True)
        return torch.stack([weight * kind for weight, kind in pairs]).sum(0)

    def evidence(
        self, logits: Tensor, states: Tensor, mask: Tensor, photos: Tensor
    ) -> list[Tensor]:
        """Each kind as (B, answers), from the token states and each question's mean region."""
        question = self.question(masked_mean(states, mask, photos.dtype))
        named = naming(self.tokens(states, mask) @ self.token.answers.T)
        return [
            logits,
            self.log_frequency.expand_as(logits),
            question @ self.question.answers.T,
            (self.memberships(question) @ self.group_answers).log(),
            self.outline(photos) @ self.outline.answers.T,
            self.detail(photos) @ self.detail.answers.T,
            named,
            named * (question @ self.naming).unsqueeze(1),
        ]

    def tokens(self, states: Tensor, mask: Tensor) -> Tensor:
        return self.token(states.to(self.token.mean.dtype)) * mask.unsqueeze(-1)

    def memberships(self, question: Tensor) -> Tensor:
        return (GROUP_SHARPNESS * question @ self.groups.T).softmax(-1)


def naming(cosines: Tensor) -> Tensor:
    """From 0 to 1, for the cosines (B, tokens, ...) of a question's tokens with answers."""
    return (cosines.amax(1) - LEAST_NAMING).relu() / (1 - LEAST_NAMING)


def masked_mean(vectors: Tensor, mask: Tensor, dtype: torch.dtype) -> Tensor:
    """(B, N, dim) to (B, dim)."""
    weights = mask.to(dtype).unsqueeze(1)
    return ((weights / weights.sum(-1, keepdim=True)) @ vectors.to(dtype)).squeeze(1)
