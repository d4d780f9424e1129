"""After training, on held-out questions: the weights of hints and choices, and the temperature."""

import math
from collections.abc import Callable

import torch
from scipy.optimize import minimize_scalar
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from vqa.accuracy import score
from vqa.model.answer import AnswerModel
from vqa.model.examples import Examples
from vqa.model.hints import Hints
from vqa.model.loss import shares
from vqa.runs.history import Calibration

MOST_QUESTIONS = 6000
RIVALS = 150  # The likeliest answers, against which the hints for the right ones are weighed.
TEMPERATURES = 0.5, 4.0
CAUTION = 1.0  # How hard each is drawn to its default, against the summed loss.


def calibrate(model: AnswerModel, heldout: Examples, batch_size: int) -> Calibration:
    """Fit them for a model that is not yet calibrated, and set them."""
    count = len(heldout.questions)
    rows = torch.arange(0, count, math.ceil(count / MOST_QUESTIONS))
    if model.hints:
        model.hints.weights.copy_(_hint_weights(model, model.hints, heldout, batch_size))
    model.temperature.fill_(_temperature(model, heldout, batch_size, rows))
    with_choices = rows[[bool(heldout.questions[row].choices) for row in rows.tolist()]]
    if len(with_choices):
        model.choice_weights.copy_(_choice_weights(model, heldout, batch_size, with_choices))
    return calibration_of(model)


def calibration_of(model: AnswerModel) -> Calibration:
    hints = model.hints.weights.tolist() if model.hints else []
    return Calibration(float(model.temperature), model.choice_weights.tolist(), hints)


def restore(model: AnswerModel, calibration: Calibration) -> None:
    model.temperature.fill_(calibration.temperature)
    model.choice_weights.copy_(torch.tensor(calibration.choice_weights))
    if model.hints:
        model.hints.weights.copy_(torch.tensor(calibration.hint_weights))


@torch.no_grad()
def _hint_weights(model: AnswerModel, hints: Hints, heldout: Examples, batch_size: int) -> Tensor:
    """A regression of the right answers on the evidence for each."""
    evidence, targets, rows = [], [], heldout.answerable
    rows = rows[:: math.ceil(len(rows) / MOST_QUESTIONS)]
    for _, batch, (logits, _) in heldout.outputs(model, batch_size, rows):
        classes, scores = batch.targets
        right = torch.zeros_like(logits).scatter_add_(1, classes, shares(scores).to(logits))
        kept = logits.masked_fill(right > 0, torch.inf).topk(min(RIVALS, logits.shape[1])).indices
        kinds = hints.evidence(logits, *model.token_states(batch), model.photos(batch))
        evidence.append(torch.stack([kind.gather(1, kept) for kind in kinds], -1))
        targets.append(right.gather(1, kept))
    link = model.loss.log_probabilities
    return _regression(torch.cat(evidence), torch.cat(targets), hints.weights, link)


def _temperature(model: AnswerModel, heldout: Examples, batch_size: int, rows: Tensor) -> float:
    """That at which the probability of the given answer is closest to what the answer earns.

    Unlike the loss, this counts the questions whose answer the model cannot give.
    """
    logits = torch.cat([output.logits for *_, output in heldout.outputs(model, batch_size, rows)])
    answers = [heldout.answers[number] for number in logits.argmax(-1).tolist()]
    questions = [heldout.questions[row] for row in rows.tolist()]
    earned = logits.new_tensor(score(answers, questions, heldout.metric).per_question) / 100

    def error(log: float) -> float:
        logs = model.loss.log_probabilities(logits / math.exp(log))
        return float((logs.amax(-1).exp() - earned).square().sum()) + CAUTION * log**2

    bounds = tuple(map(math.log, TEMPERATURES))
    return math.exp(minimize_scalar(error, bounds=bounds, options={"xatol": 0.01}).x)


def _choice_weights(model: AnswerModel, heldout: Examples, batch_size: int, rows: Tensor) -> Tensor:
    """A logistic regression of the right choice on the evidence for each."""
    found: list[Tensor] = []
    for asked, batch, output in heldout.outputs(model, batch_size, rows):
        images = batch.aligned_of(list(range(len(asked))))
        evidence, mask = heldout.chooser.evidence(model, output.logits, images, asked)
        found += [own[kept].cpu().double() for own, kept in zip(evidence, mask, strict=True)]
    questions = [heldout.questions[row] for row in rows.tolist()]
    choices, asking = zip(*((c, q) for q in questions for c in q.choices), strict=True)
    earned = torch.tensor(score(choices, asking, heldout.metric).per_question).double() / 100
    targets = pad_sequence(list(earned.split(list(map(len, found)))), True, -1)

    def link(logits: Tensor) -> Tensor:
        return logits.masked_fill(targets < 0, -1e9).log_softmax(-1)

    return _regression(pad_sequence(found, True), targets.clamp_min(0), model.choice_weights, link)


@torch.enable_grad()
def _regression(
    evidence: Tensor, targets: Tensor, default: Tensor, link: Callable[[Tensor], Tensor]
) -> Tensor:
    """The weights at which `link(evidence @ weights)` best gives the targets' logarithms."""
    evidence, targets, default = (part.cpu().double() for part in (evidence, targets, default))
    weights = default.clone().requires_grad_()
    optimizer = torch.optim.LBFGS(
        [weights], max_iter=100, tolerance_change=1e-4, line_search_fn="strong_wolfe"
    )

    def loss() -> Tensor:
        optimizer.zero_grad()
        value = CAUTION / 10 * (weights - default).square().sum()
        (value := value - (link(evidence @ weights) * targets).sum()).backward()
        return value

    optimizer.step(loss)
    return weights.detach()
