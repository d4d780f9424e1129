"""The training split, divided into what is fitted and what is held out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch

from vqa.data.bank import mean_region
from vqa.data.records import Question
from vqa.data.splits import set_aside
from vqa.data.store import FeatureStore
from vqa.errors import UserError
from vqa.examples import Examples
from vqa.fusions import FusionFactory
from vqa.model import AnswerModel
from vqa.text.encoder import TextEncoder
from vqa.training.settings import ModelSettings
from vqa.vocabulary import frequent_answers


@dataclass(frozen=True)
class Corpus:
    train: Examples
    heldout: Examples

    @classmethod
    def build(
        cls,
        questions: Sequence[Question],
        store: FeatureStore,
        encoder: TextEncoder,
        vocabulary_size: int,
        heldout_share: float,
        device: torch.device,
    ) -> Self:
        aside = set_aside((question.image for question in questions), heldout_share)
        if not aside:
            raise UserError("Training needs at least two images, so that one can be held out.")
        fitted = [question for question in questions if question.image not in aside]
        held = [question for question in questions if question.image in aside]
        answers = frequent_answers(fitted, vocabulary_size)
        mean = mean_region(store, sorted({question.image for question in fitted})).to(device)
        train, heldout = (Examples(part, answers, encoder, store, mean) for part in (fitted, held))
        if not len(heldout.answerable):
            raise UserError(
                f"None of the {len(held)} held-out questions has an answer that occurs in the "
                "rest, so models cannot be compared. Add questions, or raise --heldout."
            )
        return cls(train, heldout)

    def new_model(self, settings: ModelSettings, fusion: FusionFactory, seed: int) -> AnswerModel:
        """A fresh model that knows the statistics of the fitted questions."""
        torch.manual_seed(seed)
        vectors, region_mean = self.train.vectors, self.train.regions.mean
        answers = len(self.train.answers)
        model = AnswerModel(vectors.shape[1], len(region_mean), answers, settings, fusion)
        std, mean = torch.std_mean(vectors, dim=0, correction=0)
        model.question_mean.copy_(mean)
        model.question_std.copy_(std.where(std > 1e-5, 1.0))
        model.region_mean.copy_(region_mean)
        model.log_prior.copy_(self.train.log_prior())
        return model.to(self.train.device)
