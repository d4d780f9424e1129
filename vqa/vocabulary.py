"""The answers that a model chooses among."""

from collections import Counter
from collections.abc import Sequence
from functools import cache
from itertools import chain

import numpy as np

from vqa.accuracy.metric import choose_metric, credit
from vqa.accuracy.normalize import normalize_answer, trim
from vqa.data.records import Question


def frequent_answers(questions: Sequence[Question], size: int) -> list[str]:
    """The most frequent answers after normalisation, each in its most frequent raw spelling.

    The official metric does not normalise when all references agree, so the spelling matters.
    """
    totals: Counter[str] = Counter()
    spellings: dict[str, str] = {}
    for raw, count in Counter(chain.from_iterable(q.answers for q in questions)).most_common():
        key = normalize_answer(raw)
        totals[key] += count
        spellings.setdefault(key, trim(raw))
    return [spellings[key] for key, _ in totals.most_common(size)]


def soft_targets(
    questions: Sequence[Question], answers: Sequence[str]
) -> tuple[np.ndarray, np.ndarray]:
    """Classes and their weights, both (questions, most classes of one question).

    A weight is the score that the answer would earn, scaled so that a row sums to 1. A question
    with no answer in the vocabulary has a row of zeros.
    """
    classes = {normalize_answer(answer): number for number, answer in enumerate(answers)}
    graded = choose_metric(questions) == "vqa"

    @cache
    def worth(count: int, references: int) -> float:
        return credit([n < count for n in range(references)]) if graded else 1.0

    rows = []
    for question in questions:
        found = [classes.get(normalize_answer(answer)) for answer in question.answers]
        rows.append({c: worth(found.count(c), len(found)) for c in found if c is not None})
    lengths = np.array([len(row) for row in rows])
    filled = np.arange(max(1, lengths.max())) < lengths[:, None]
    ids, weights = np.zeros(filled.shape, np.int64), np.zeros(filled.shape, np.float32)
    ids[filled] = [number for row in rows for number in row]
    weights[filled] = [weight for row in rows for weight in row.values()]
    return ids, weights / weights.sum(axis=1, keepdims=True).clip(min=1e-9)
