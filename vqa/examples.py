"""Questions as tensors, and a model's loss and answers on them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from vqa.data.bank import RegionBank
from vqa.data.records import Question
from vqa.data.store import FeatureStore
from vqa.model import AnswerModel
from vqa.text.encoder import TextEncoder
from vqa.vocabulary import soft_targets

EVALUATION_BATCH = 256


class Examples:
    """Encodes each distinct question once, and holds each image once."""

    def __init__(
        self,
        questions: Sequence[Question],
        answers: Sequence[str],
        encoder: TextEncoder,
        store: FeatureStore,
        region_mean: Tensor,
    ) -> None:
        device = region_mean.device
        self.questions, self.answers, self.device = questions, answers, device
        texts, self._text_of = _distinct([question.text for question in questions])
        images, self._image_of = _distinct([question.image for question in questions])
        self.vectors = encoder(texts).to(device)
        self.regions = RegionBank(store, images, region_mean)
        classes, weights = map(torch.from_numpy, soft_targets(questions, answers))
        self.answerable = weights.any(dim=1).nonzero().squeeze(1)
        """The rows of the questions that have an answer in the vocabulary."""
        self._classes, self._weights = classes.to(device), weights.to(device)

    def inputs(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """The arguments of `AnswerModel.forward`."""
        return self.vectors[self._text_of[rows]], *self.regions.batch(self._image_of[rows])

    def summed_loss(self, logits: Tensor, rows: Tensor) -> Tensor:
        """The soft-target cross-entropy. Questions with no answer in the vocabulary add 0."""
        chosen = logits.float().log_softmax(-1).gather(1, self._classes[rows])
        return -(chosen * self._weights[rows]).sum()

    def agreement(self) -> float:
        """The chance that two draws from a question's target are equal: 1 for single answers."""
        return float(self._weights.square().sum() / len(self.answerable))

    def log_prior(self) -> Tensor:
        mass = (
            self._classes.flatten().cpu().bincount(self._weights.flatten().cpu(), len(self.answers))
        )
        return (mass / mass.sum()).clamp_min(1e-9).log()

    @torch.no_grad()
    def evaluate(self, model: AnswerModel) -> tuple[float, list[str]]:
        """The mean loss over answerable questions, and the model's answer to every question."""
        model.eval()
        total, chosen = torch.zeros((), device=self.device), []
        for rows in torch.arange(len(self.questions)).split(EVALUATION_BATCH):
            logits = model(*self.inputs(rows))
            total += self.summed_loss(logits, rows)
            chosen.append(logits.argmax(-1))
        predictions = [self.answers[number] for number in torch.cat(chosen).tolist()]
        return float(total / len(self.answerable)), predictions


def _distinct(values: Sequence[str]) -> tuple[list[str], Tensor]:
    """The distinct values, and the place of each value among them."""
    places: dict[str, int] = {}
    index = torch.tensor([places.setdefault(value, len(places)) for value in values])
    return list(places), index
