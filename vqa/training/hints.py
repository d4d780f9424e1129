"""The tables of a model's hints, from two passes over the questions that it was fitted on."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from vqa.model.answer import AnswerModel
from vqa.model.examples import Examples
from vqa.model.hints import NEUTRAL_WEIGHTS, Hints, Space, masked_mean, naming
from vqa.model.loss import shares
from vqa.model.text.encoder import TextEncoder

BATCH = 256
SAMPLE, TOKEN_SAMPLE = 15_000, 2_000  # Questions that decide the spaces and the groups.
NARROW, WIDE = 128, 768  # The most directions that a space keeps.
MOST_GROUPS, GROUP_SIZE, LEAST_GROUP, GROUP_ROUNDS = 512, 8, 4, 3
NAMING_RIDGE = 2.0


class _Part(NamedTuple):
    states: Tensor
    mask: Tensor
    photos: Tensor
    classes: Tensor
    scores: Tensor

    @property
    def questions(self) -> Tensor:
        return masked_mean(self.states, self.mask, self.photos.dtype)


@torch.no_grad()
def gather_hints(model: AnswerModel, train: Examples, encoder: TextEncoder) -> Hints:
    """With neutral weights."""
    hints, rows = Hints(), train.answerable
    hints.weights = model.prior.new_tensor(list(NEUTRAL_WEIGHTS.values()))
    _choose_spaces(hints, _parts(model, train, rows[:: math.ceil(len(rows) / SAMPLE)]))
    hints.token.answers = hints.token((model.encoder or encoder).meanings(train.answers))
    _average(hints, _parts(model, train, rows))
    return hints


def _parts(model: AnswerModel, train: Examples, rows: Tensor) -> Iterator[_Part]:
    for batch in train.batches(rows.split(BATCH), model.encoder is not None):
        yield _Part(*model.token_states(batch), model.photos(batch), *batch.targets)


def _choose_spaces(hints: Hints, parts: Iterator[_Part]) -> None:
    questions, photos, tokens = [], [], []
    for number, part in enumerate(parts):
        questions.append(part.questions)
        photos.append(part.photos)
        if number * BATCH < TOKEN_SAMPLE:
            tokens.append(part.states[part.mask].to(part.photos.dtype))
    whiten(asked := torch.cat(questions), (hints.question, 0.25, WIDE))
    whiten(torch.cat(tokens), (hints.token, 0.5, NARROW))
    whiten(torch.cat(photos), (hints.outline, 0.25, NARROW), (hints.detail, 0.5, WIDE))
    hints.groups = _centres(hints.question(asked))


def whiten(vectors: Tensor, *spaces: tuple[Space, float, int]) -> None:
    """Each space divides so many principal directions by that power of their variance."""
    centred = vectors - (mean := vectors.mean(0))
    variances, directions = torch.linalg.eigh(centred.T @ centred / len(centred))
    variances = variances + 0.05 * variances.mean() + 1e-3 * mean.square().mean() + 1e-12
    for space, power, most in spaces:
        kept = variances[-most:]
        scales = kept**-power / (kept ** (1 - 2 * power)).sum().sqrt()
        space.mean, space.basis = mean.clone(), (directions[:, -most:] * scales).contiguous()


def _centres(questions: Tensor) -> Tensor:
    """Spherical k-means, without the groups that are too small to tell anything."""
    centres = questions[:: max(GROUP_SIZE, math.ceil(len(questions) / MOST_GROUPS))]
    for _ in range(GROUP_ROUNDS):
        nearest = (questions @ centres.T).argmax(1)
        centres = F.normalize(torch.zeros_like(centres).index_add_(0, nearest, questions))
    sizes = nearest.bincount(minlength=len(centres))
    return centres[sizes >= sizes.max().clamp_max(LEAST_GROUP)]


def _average(hints: Hints, parts: Iterator[_Part]) -> None:
    names, spaces = hints.token.answers, (hints.question, hints.outline, hints.detail)
    widths = [*(space.basis.shape[1] for space in spaces), len(hints.groups)]
    sums, moments = names.new_zeros(len(names), sum(widths)), names.new_zeros(2 * [widths[0] + 2])
    for part in parts:
        question, targets = hints.question(part.questions), shares(part.scores).to(names.dtype)
        photos = hints.outline(part.photos), hints.detail(part.photos)
        values = torch.cat([question, *photos, hints.memberships(question)], 1)
        rows, places = targets.nonzero(as_tuple=True)
        sums.index_add_(0, part.classes[rows, places], values[rows] * targets[rows, places, None])
        named = naming(hints.tokens(part.states, part.mask) @ names[part.classes].mT)
        named = (named * targets).sum(1, keepdim=True)
        columns = torch.cat([question, torch.ones_like(named), named], 1)
        moments += columns.T @ columns
    *totals, in_groups = sums.split(widths, 1)
    for space, total in zip(spaces, totals, strict=True):
        space.answers = F.normalize(total, eps=0.1)
    counts = in_groups.sum(1)
    hints.log_frequency = (counts + 0.5).log()
    floor = 0.01 * (counts / counts.sum() + 1e-3).sqrt()
    hints.group_answers = (F.normalize(in_groups.T, p=1) + floor).contiguous()
    hints.naming = _slopes(moments)


def _slopes(moments: Tensor) -> Tensor:
    """A ridge regression, in standard deviations of y, from the moments of [x, 1, y]."""
    count, sums = moments[-2, -2], moments[-2]
    scatter = moments - sums.outer(sums) / count
    ridged = scatter[:-2, :-2] + NAMING_RIDGE * torch.eye(len(scatter) - 2).to(scatter)
    spread = (scatter[-1, -1] / count).clamp_min(1e-4).sqrt()
    return torch.linalg.solve(ridged, scatter[:-2, -1]) / spread
