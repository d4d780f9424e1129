"""For each seed, a model for each penalty strength and a final one, with checkpoints on the way."""

import gc
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from pathlib import Path

from fusion import LayerCollapseWarning, RoundPruner
from vqa.model.answer import AnswerModel
from vqa.runs import history
from vqa.runs.history import Candidate, Epoch, Outcome
from vqa.support.console import progress_bar, say
from vqa.support.errors import Interrupted, UserError
from vqa.training.calibration import calibrate, calibration_of, restore
from vqa.training.checkpoint import Progress, deferred_signals
from vqa.training.cluster import Cluster
from vqa.training.corpus import Corpus
from vqa.training.hints import gather_hints
from vqa.training.loop import Trial
from vqa.training.selection import overtaken_by, select, shorter_schedule, strengths
from vqa.training.settings import TrainSettings
from vqa.training.step import Diverged

SAVE = 1  # A request for a checkpoint. Higher ones are the numbers of signals.


class _Overfitted(Exception):
    """With the number of epochs to start again with."""


@dataclass
class Sweep:
    corpus: Corpus
    settings: TrainSettings
    cluster: Cluster
    new_model: Callable[[Corpus, TrainSettings], AnswerModel]
    keep: Callable[[Candidate, AnswerModel, Corpus], None]
    """Gets each candidate that has weights, in the first process."""
    folder: Path
    """Where checkpoints go."""
    progress: Progress = field(default_factory=Progress)

    def run(self) -> list[Outcome]:
        """Train the candidates that `progress` lacks, and return each seed's."""
        self._save()
        self._places = count()
        seeds = range(self.settings.seed, self.settings.seed + self.settings.seeds)
        with deferred_signals() as self._signals:
            return [self._of_seed(replace(self.settings, seed=seed)) for seed in seeds]

    def _of_seed(self, settings: TrainSettings) -> Outcome:
        trained: list[Candidate] = []
        for options in self._plan(trained):
            trained.append(self._next(partial(self._candidate, options, settings, trained)))
            if trained[-1].history and not trained[-1].best.ranks:
                break
        if not any(candidate.finished for candidate in trained):
            return Outcome(trained, None, None)
        chosen = select(trained, settings)
        if not settings.fit_heldout:
            return Outcome(trained, chosen, None)
        final = self._next(partial(self._final, chosen, settings))
        return Outcome(trained, chosen, None if final.stopped else final)

    def _next(self, train: Callable[[], Candidate]) -> Candidate:
        """The next candidate in the order of the whole job. It may have been trained before."""
        if (place := next(self._places)) == len(self.progress.candidates):
            self.progress.candidates.append(train())
            self.progress.trial = self.progress.epochs = None
            self._save()
            gc.collect()  # An optimiser and its pruner refer to each other.
        return self.progress.candidates[place]

    def _plan(self, trained: list[Candidate]) -> Iterator[tuple[float, ...]]:
        if self.settings.budget:
            return iter([()])
        if self.settings.select == "round":
            return iter([tuple(sorted(set(map(float, self.settings.reg))))])
        return ((reg,) for reg in strengths(trained, self.settings))

    def _candidate(
        self, options: tuple[float, ...], settings: TrainSettings, rivals: list[Candidate]
    ) -> Candidate:
        def verdict(epochs: list[Epoch], finished: bool) -> str | None:
            if shorter := shorter_schedule(epochs, settings):
                raise _Overfitted(shorter)
            rival = None if finished else overtaken_by(epochs, rivals, settings)
            return f"it is clearly behind --{history.label(rival.reg)}" if rival else None

        while True:
            planned = replace(settings, epochs=self.progress.epochs or settings.epochs)
            try:
                candidate, model = self._train(self.corpus, options, planned, verdict)
                break
            except _Overfitted as error:
                [self.progress.epochs], self.progress.trial = error.args, None
                say(f"The model overfits, so it starts again with {self.progress.epochs} epochs.")
        if candidate.finished and self.corpus.heldout:
            self._add_hints(model, self.corpus)
            calibration = calibrate(model, self.corpus.heldout, settings.part_size)
            candidate = replace(candidate, calibration=calibration)
        elif self.corpus.start:
            candidate = replace(candidate, calibration=calibration_of(self.corpus.start.model))
        return self._kept(candidate, model, self.corpus)

    def _final(self, chosen: Candidate, settings: TrainSettings) -> Candidate:
        """The chosen candidate's training, up to its best epoch, on all questions."""
        say("Training the chosen model again, with the held-out questions too.")
        options = () if chosen.reg is None else (chosen.reg,)
        settings, whole = replace(settings, epochs=chosen.epochs), self.corpus.whole
        candidate, model = self._train(whole, options, settings, last=chosen.best.epoch)
        candidate = replace(candidate, calibration=chosen.calibration, is_final=True)
        return self._kept(candidate, model, whole)

    def _kept(self, candidate: Candidate, model: AnswerModel, corpus: Corpus) -> Candidate:
        if candidate.calibration:
            if candidate.calibration.hint_weights:
                self._add_hints(model, corpus)
            restore(model, candidate.calibration)
        if candidate.history and self.cluster.is_first:
            self.keep(candidate, model, corpus)
        return candidate

    def _add_hints(self, model: AnswerModel, corpus: Corpus) -> None:
        if self.settings.hints and not model.hints:
            model.hints = gather_hints(model, corpus.train, corpus.encoder)

    def _train(
        self,
        corpus: Corpus,
        options: tuple[float, ...],
        settings: TrainSettings,
        verdict: Callable[[list[Epoch], bool], str | None] = lambda *_: None,
        last: int | None = None,
    ) -> tuple[Candidate, AnswerModel]:
        """After each epoch, `verdict` may give a reason to stop. The model has its best weights."""
        model = self.new_model(corpus, settings)
        start_size, planned = model.fusion_params, next(iter(options), None)
        if not (start_ranks := model.ranks):
            if settings.budget:
                raise UserError("This fusion has nothing to prune, so it cannot meet a --budget.")
            say("This fusion has nothing to prune, so one model is trained, without a penalty.")
            options = (0.0,)
        label = f"reg {' '.join(f'{reg:g}' for reg in options)}" if options else "budget"
        seed = settings.seed if settings.seeds > 1 else None
        label += "" if seed is None else f" --seed {seed}"
        say(f"--{label}, from {start_size:,} fusion parameters")
        trial = Trial(model, options, corpus, settings, self.cluster, last)
        if self.progress.trial:
            trial.load_state_dict(self.progress.trial)
            say(f"Resuming after step {trial.pruner.steps:,}.")
        stopped = None
        try:
            while not (trial.finished or stopped):
                self._epoch(trial, label if last is None else f"{label} final")
                stopped = verdict(trial.record.history, trial.finished)
        except Diverged as error:
            stopped = f"{error} in epoch {len(trial.record.history) + 1}"
        if stopped:
            say(f"--{label} ends here, as {stopped}.")
        epochs = trial.record.history
        rounds = trial.pruner.chosen if isinstance(trial.pruner, RoundPruner) else []
        finished = any(epoch.phase == "refit" for epoch in epochs)
        reg = statistics.mode(rounds) if rounds else options[0] if finished and options else planned
        if epochs:
            model.load_state_dict(trial.record.best_state)
        facts = reg, start_size, epochs, stopped, finished, rounds, trial.plan.epochs
        return Candidate(*facts, seed=seed, start_ranks=start_ranks), model

    def _epoch(self, trial: Trial, label: str) -> None:
        with progress_bar() as bar, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", LayerCollapseWarning)
            title = f"epoch {len(trial.record.history) + 1}/{trial.plan.epochs}"
            task = bar.add_task(title, total=(steps := trial.plan.steps_per_epoch))
            for _ in trial.train_epoch():
                bar.update(task, completed=(trial.pruner.steps - 1) % steps + 1)
                self._attend(trial)
        for warning in caught:
            say(f"Warning: {warning.message}")
        epoch = trial.end_epoch()
        say(str(epoch))
        # Some trackers drop a step that goes back, so the epochs of all candidates count on.
        step = epoch.epoch + sum(len(candidate.history) for candidate in self.progress.candidates)
        self.cluster.log({f"{label}/{k}": v for k, v in epoch.metrics().items()}, step)

    def _attend(self, trial: Trial) -> None:
        """Save if it is time or a signal came, and stop after a signal."""
        due = time.monotonic() - self._saved >= self.settings.checkpoint_seconds
        if request := self.cluster.agree(max([SAVE * due, *self._signals]), trial.pruner.steps):
            trial.stepper.check()
            self.progress.trial = trial.state_dict()
            self._save()
            if request != SAVE:
                raise Interrupted(request)

    def _save(self) -> None:
        if self.cluster.is_first:
            self.progress.save(self.folder)
        self._saved = time.monotonic()
