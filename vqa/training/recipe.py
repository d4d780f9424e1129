"""The defaults that follow from the size of a set."""

import math
from dataclasses import replace

import numpy as np

from vqa.model.settings import ModelSettings
from vqa.training.settings import TrainSettings

# The values at these numbers of training questions. Between them, they follow the logarithm.
QUESTIONS = (600, 6_000, 14_000, 200_000)
BATCH_SIZE = (32, 150, 150, 512)
DROPOUT, ALIGNED_DROPOUT = (0.6, 0.6, 0.6, 0.45), (0.7, 0.7, 0.7, 0.45)
EPOCHS, ALIGNED_EPOCHS = (8, 8, 12, 12), (8, 8, 8, 12)  # Aligned scores leave less to learn.
HELDOUT = (0.25, 0.15, 0.1, 0.03)
MIN_STEPS = 100
INIT_SHARE = 1 / 3  # Of the epochs, for a model that starts from a trained one.
SMALL_SET = 30_000  # Up to so many questions, the held-out ones are fitted too, and hints help.


def _at(questions: int, values: tuple[float, ...]) -> float:
    return float(np.interp(math.log(questions), np.log(QUESTIONS), values))


def heldout_share(questions: int) -> float:
    return round(_at(questions, HELDOUT), 2)


def completed(
    settings: TrainSettings, model: ModelSettings, fitted: int, heldout: int
) -> tuple[TrainSettings, ModelSettings]:
    """The settings, with a value for each default that depends on the numbers of questions."""
    questions = fitted + heldout
    passes, rates = (ALIGNED_EPOCHS, ALIGNED_DROPOUT) if model.aligned_scores else (EPOCHS, DROPOUT)
    batch_size = settings.batch_size or round(_at(questions, BATCH_SIZE))
    epochs = max(
        round(_at(questions, passes)), math.ceil(MIN_STEPS / math.ceil(fitted / batch_size))
    )
    epochs = settings.epochs or (int(INIT_SHARE * epochs) if settings.init else epochs)
    again = settings.fit_heldout
    again = questions <= SMALL_SET if again is None else again
    again = again and heldout > 0 and settings.select != "round"  # Rounds need held-out data.
    hints = questions <= SMALL_SET if settings.hints is None else settings.hints
    dropout = round(_at(questions, rates), 2) if model.dropout is None else model.dropout
    return (
        replace(settings, batch_size=batch_size, epochs=epochs, fit_heldout=again, hints=hints),
        replace(model, dropout=dropout),
    )
