"""Scores of predicted answers against references."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import chain
from operator import add
from typing import Any, Literal, Protocol

from vqa.accuracy.normalize import normalize_answer, trim

Metric = Literal["vqa", "match"]
METRIC_NAMES = {"vqa": "official VQA accuracy", "match": "match with any reference"}
MIN_REFERENCES = 4  # With fewer, the official formula gives a perfect answer less than 1.


class Answered(Protocol):
    @property
    def answers(self) -> Sequence[str]: ...
    @property
    def answer_type(self) -> str | None: ...
    @property
    def question_type(self) -> str | None: ...


@dataclass(frozen=True)
class Scores:
    """Percentages, rounded to two places."""

    metric: Metric
    overall: float
    per_answer_type: dict[str, float]
    per_question_type: dict[str, float]
    per_question: list[float]

    def to_json(self) -> dict[str, Any]:
        """The figures under the official script's names."""
        return {
            "metric": self.metric,
            "overall": self.overall,
            "perAnswerType": self.per_answer_type,
            "perQuestionType": self.per_question_type,
        }


def choose_metric(references: Iterable[Sequence[str]]) -> Metric:
    return "vqa" if min(map(len, references)) >= MIN_REFERENCES else "match"


def credit(hits: Sequence[bool]) -> float:
    """Leave out each reference in turn, score min(1, other matches / 3), and average."""
    count = sum(hits)
    if count == 0 or count > 3:
        return float(count > 0)
    return _sum([min(1.0, (count - hit) / 3) for hit in hits]) / len(hits)


def vqa_accuracy(prediction: str, references: Sequence[str]) -> float:
    """The official accuracy of one answer, from 0 to 1."""
    if not references:
        raise ValueError("a question needs at least one reference answer")
    distinct = set(references)
    unanimous = len(distinct) == 1 or len(set(map(trim, distinct))) == 1
    clean = trim if unanimous else normalize_answer
    prediction = clean(prediction)
    matching = {reference for reference in distinct if clean(reference) == prediction}
    return credit([reference in matching for reference in references]) if matching else 0.0


def match_accuracy(prediction: str, references: Sequence[str]) -> float:
    """1 if the answer equals any reference after normalisation, else 0."""
    return float(normalize_answer(prediction) in map(normalize_answer, references))


def score(predictions: Sequence[str], questions: Sequence[Answered]) -> Scores:
    """The official accuracy if every question has four references or more, else the match rate."""
    if not questions or len(predictions) != len(questions):
        raise ValueError(f"cannot score {len(predictions)} answers to {len(questions)} questions")
    references = [question.answers for question in questions]
    metric = choose_metric(references)
    accuracy = vqa_accuracy if metric == "vqa" else match_accuracy
    spellings: dict[str, set[str]] = defaultdict(set)
    for raw in set(chain.from_iterable(references)):
        spellings[normalize_answer(raw)].add(raw)
    # Most answers are plainly right or plainly wrong, and need no closer look.
    values = [
        1.0
        if given.count(answer) > 3
        else 0.0
        if spellings[normalize_answer(answer)].isdisjoint(given)
        else accuracy(answer, given)
        for answer, given in zip(predictions, references, strict=True)
    ]

    def by(kinds: Iterable[str | None]) -> dict[str, float]:
        groups: dict[str | None, list[float]] = defaultdict(list)
        for kind, value in zip(kinds, values, strict=True):
            groups[kind].append(value)
        return {kind: _percent(group) for kind, group in groups.items() if kind is not None}

    percents = {value: _percent([value]) for value in set(values)}
    return Scores(
        metric,
        _percent(values),
        by(question.answer_type for question in questions),
        by(question.question_type for question in questions),
        [percents[value] for value in values],
    )


def _percent(values: Sequence[float]) -> float:
    return round(100 * _sum(values) / len(values), 2)


def _sum(values: Sequence[float]) -> float:
    """Left to right, as the official script adds; from Python 3.12, sum() rounds otherwise."""
    return reduce(add, values)
