"""Multiple choice: the probabilities of a question's own choices, known to the model or not."""

import re
from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional as F

from vqa.accuracy.metric import Metric, answer_key
from vqa.model.batch import padded
from vqa.model.ensemble import Model, members_of
from vqa.model.settings import ModelSettings
from vqa.model.text.answers import AnswerVectors
from vqa.model.text.encoder import TextEncoder
from vqa.regions.base import AlignedId

Asked = tuple[str, Sequence[str]]
"""A question and its choices."""
LEAST_LOG = -20.0


class Chooser:
    """Weighs the evidence that `CHOICE_WEIGHTS` lists.

    A choice that is not among the answers is known by its text: the question encoder tells how
    like the model's own answers it is, and the aligned model how like the photo.
    """

    def __init__(
        self,
        answers: Sequence[str],
        metric: Metric,
        encoder: TextEncoder,
        aligned: AlignedId | None,
        settings: ModelSettings,
    ) -> None:
        self.answers, self._encoder = answers, encoder
        prompt = settings.constants.answer_prompt
        self._vectors = AnswerVectors(aligned, prompt, encoder.device) if aligned else None
        self._key = answer_key(metric)
        self._meanings: dict[str, Tensor] = {}

    def probabilities(
        self, model: Model, logits: Tensor, images: Tensor | None, asked: Sequence[Asked]
    ) -> Tensor:
        """(B, most choices), with zeros as padding. `images` has aligned vectors, B of them."""
        evidence, mask = self.evidence(model, logits, images, asked)
        weights = torch.stack([member.choice_weights for member in members_of(model)]).mean(0)
        return (evidence @ weights).masked_fill(~mask, -torch.inf).softmax(-1)

    def evidence(
        self, model: Model, logits: Tensor, images: Tensor | None, asked: Sequence[Asked]
    ) -> tuple[Tensor, Tensor]:
        """(B, most choices, kinds of evidence), and the mask of the choices."""
        first, texts = members_of(model)[0], [text for _, choices in asked for text in choices]
        places, mask = padded(torch.arange(len(texts)).split([len(c) for _, c in asked]))
        places, mask = places.to(logits.device), mask.to(logits.device)
        numbers = [self._classes.get(self._key(text), -1) for text in texts]
        classes = places.new_tensor(numbers)[places]
        unknown, logs = (classes < 0).to(logits.dtype), model.loss.log_probabilities(logits)
        own = logs.gather(1, classes.clamp_min(0)).clamp_min(LEAST_LOG) * (1 - unknown)
        prior = first.loss.log_probabilities(first.prior)[classes] * (1 - unknown)
        vocabulary, centre = self._vocabulary
        meanings = F.normalize(self._meanings_of(texts) - centre)[places]
        likeness = (meanings.to(logs) * (logs.exp() @ vocabulary.to(logs)).unsqueeze(1)).sum(-1)
        named = logs.new_tensor([_names(q, text) for q, choices in asked for text in choices])
        whole = best = torch.zeros_like(own)
        if first.aligned and self._vectors and images is not None:
            vectors = first.aligned.answers[numbers]
            if new := [place for place, number in enumerate(numbers) if number < 0]:
                vectors[new] = self._vectors([texts[place] for place in new]).to(vectors)
            whole, best, _ = first.aligned.scores(images, vectors[places]).unbind(1)
        kinds = own, prior, unknown, likeness, likeness * unknown, named[places], whole, best
        return torch.stack([*kinds, whole * unknown, best * unknown], -1), mask

    @cached_property
    def _classes(self) -> dict[str, int]:
        return {self._key(answer): number for number, answer in enumerate(self.answers)}

    @cached_property
    def _vocabulary(self) -> tuple[Tensor, Tensor]:
        """The answers' meanings about their centre, and that centre."""
        meanings = self._meanings_of(self.answers)
        return F.normalize(meanings - meanings.mean(0)), meanings.mean(0)

    def _meanings_of(self, texts: Sequence[str]) -> Tensor:
        if new := sorted(set(texts) - self._meanings.keys()):
            self._meanings.update(zip(new, self._encoder.meanings(new), strict=True))
        return torch.stack([self._meanings[text] for text in texts])


def _names(question: str, choice: str) -> bool:
    return bool(re.search(rf"\b{re.escape(choice.casefold())}\b", question.casefold()))
