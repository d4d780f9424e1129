"""One model for each penalty strength, and the run folder that holds them."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from vqa.console import say
from vqa.data.prepared import PreparedSet
from vqa.device import choose_device, choose_precision
from vqa.files import write_json
from vqa.fusions import FusionFactory, builtin_fusion
from vqa.model import AnswerModel
from vqa.report import write_report
from vqa.run import RUN, Run, RunManifest
from vqa.text.encoder import TextEncoder
from vqa.training.corpus import Corpus
from vqa.training.loop import fit
from vqa.training.selection import Candidate, select, strengths
from vqa.training.settings import ModelSettings, TrainSettings, write_settings


def train(
    data: Path,
    out: Path,
    settings: TrainSettings | None = None,
    model_settings: ModelSettings | None = None,
    *,
    fusion: FusionFactory = builtin_fusion,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Train on the prepared set `data`, write the run folder `out`, and return its summary."""
    settings, model_settings = settings or TrainSettings(), model_settings or ModelSettings()
    prepared, device = PreparedSet.open(data), choose_device(settings.device)
    questions, split = prepared.answered("train"), prepared.reported_split
    with RUN.create(out, overwrite) as folder, prepared.store() as store:
        encoder = TextEncoder(model_settings.text_encoder, device)
        if split:  # A fault in it must show now, not after training.
            encoder.tokenize(list({question.text for question in prepared.splits[split]}))
        corpus = Corpus.build(
            questions, store, encoder, model_settings.answers, settings.heldout, device
        )
        say(
            f"Training on {len(corpus.train.answerable):,} questions with "
            f"{len(corpus.train.answers):,} answers, on {device}; "
            f"{len(corpus.heldout.questions):,} questions are held out."
        )
        model_settings = replace(model_settings, text_encoder=encoder.identity.name)
        settings = replace(
            settings,
            epochs=settings.epochs_for(len(corpus.train.answerable)),
            precision=choose_precision(device, settings.precision),
        )
        write_settings(folder / "settings.toml", data, settings, model_settings)
        manifest = RunManifest(
            data=str(data.resolve()),
            extractor=prepared.extractor,
            encoder=encoder.identity,
            question_dim=corpus.train.vectors.shape[1],
            region_dim=store.dim,
            model=model_settings,
            custom_fusion=fusion is not builtin_fusion,
            answers=list(corpus.train.answers),
        )
        candidates, runs = [], {}
        for candidate, model in _sweep(corpus, settings, model_settings, fusion):
            candidates.append(candidate)
            runs[candidate.name] = Run(manifest, model, encoder)
            runs[candidate.name].save(folder / "candidates" / candidate.name)
        del corpus  # Its features make room for those of the reported split.
        chosen = select(candidates, settings)
        run = runs[chosen.name]
        run.save(folder)
        scores, loss = run.evaluate(prepared, split) if split else (None, None)
        summary = {
            "accuracy": scores and scores.overall,
            "loss": loss,
            "split": split,
            "metric": scores and scores.metric,
            "extractor": str(prepared.extractor),
            **chosen.summary(),
            "fusion_params_start": chosen.start_size,
            "total_params": sum(parameter.numel() for parameter in run.model.parameters()),
            "candidates": [candidate.summary() for candidate in candidates],
            "ranks": run.model.ranks,
        }
        write_json(folder / "summary.json", summary)
        histories = [{"reg": c.reg, "epochs": list(map(asdict, c.history))} for c in candidates]
        write_json(folder / "history.json", histories)
        write_report(folder / "report.html", summary, candidates, chosen, scores)
    return summary


def _sweep(
    corpus: Corpus, settings: TrainSettings, model_settings: ModelSettings, fusion: FusionFactory
) -> Iterator[tuple[Candidate, AnswerModel]]:
    finished: list[Candidate] = []
    for reg in strengths(finished, settings):
        model = corpus.new_model(model_settings, fusion, settings.seed)
        start_size = model.fusion_params
        if not model.ranks:
            say("This fusion has nothing to prune, so one model is trained, without a penalty.")
            reg = 0.0
        say(f"--reg {reg:g}, from {start_size:,} fusion parameters")
        best, history = fit(model, corpus.train, corpus.heldout, reg, settings)
        model.zero_grad()
        finished.append(Candidate(reg, start_size, best, history))
        yield finished[-1], model
        if not model.ranks:
            return
