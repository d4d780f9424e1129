"""One model for each penalty strength; the lowest held-out loss becomes the run."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from vqa.console import say
from vqa.data.prepared import PreparedSet
from vqa.device import choose_device
from vqa.files import write_json
from vqa.fusions import FusionFactory, builtin_fusion
from vqa.model import AnswerModel
from vqa.run import RUN, Run, RunManifest
from vqa.text.encoder import TextEncoder
from vqa.training.corpus import Corpus
from vqa.training.loop import fit
from vqa.training.settings import ModelSettings, TrainSettings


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
    questions = prepared.answered("train")
    with RUN.create(out, overwrite) as folder, prepared.store() as store:
        encoder = TextEncoder(model_settings.text_encoder, device)
        if split := prepared.reported_split:  # A fault in it must show now, not after training.
            encoder.tokenize(list({question.text for question in prepared.splits[split]}))
        corpus = Corpus.build(
            questions, store, encoder, model_settings.answers, settings.heldout, device
        )
        say(
            f"Training on {len(corpus.train.answerable):,} questions with "
            f"{len(corpus.train.answers):,} answers, on {device}; "
            f"{len(corpus.heldout.questions):,} questions are held out."
        )
        model, summary, histories = _sweep(corpus, settings, model_settings, fusion)
        manifest = RunManifest(
            data=str(data.resolve()),
            extractor=prepared.extractor,
            encoder=encoder.identity,
            question_dim=len(model.question_mean),
            region_dim=store.dim,
            model=model_settings,
            custom_fusion=fusion is not builtin_fusion,
            training=settings,
            answers=list(corpus.train.answers),
        )
        del corpus  # Its features make room for those of the reported split.
        run = Run(manifest, model, encoder)
        run.save(folder)
        write_json(folder / "history.json", histories)
        summary = {**_report(run, prepared), **summary}
        write_json(folder / "summary.json", summary)
    return summary


def _sweep(
    corpus: Corpus, settings: TrainSettings, model_settings: ModelSettings, fusion: FusionFactory
) -> tuple[AnswerModel, dict[str, Any], list[dict[str, Any]]]:
    """The best model, its summary, and the history of every candidate."""
    candidates: list[dict[str, Any]] = []
    histories = []
    for reg in dict.fromkeys(settings.reg):
        model = corpus.new_model(model_settings, fusion, settings.seed)
        start = model.fusion_params
        if not model.ranks:
            say("This fusion has nothing to prune, so one model is trained, without a penalty.")
            reg = 0.0
        say(f"--reg {reg:g}, from {start:,} fusion parameters")
        best, history = fit(model, corpus.train, corpus.heldout, reg, settings)
        candidate = {
            "reg": reg,
            "heldout_loss": best.heldout_loss,
            "heldout_accuracy": best.heldout_accuracy,
            "fusion_params": best.fusion_params,
            "columns": sum(map(sum, best.ranks.values())),
            "epoch": best.epoch,
            "train_seconds": history[-1].seconds,
        }
        if all(best.heldout_loss < other["heldout_loss"] for other in candidates):
            winner, chosen = model, candidate
        candidates.append(candidate)
        histories.append({"reg": reg, "epochs": [asdict(epoch) for epoch in history]})
        if not model.ranks:
            break
    summary = {
        **chosen,
        "fusion_params_start": start,
        "total_params": sum(parameter.numel() for parameter in winner.parameters()),
        "candidates": candidates,
        "ranks": winner.ranks,
    }
    return winner, summary, histories


def _report(run: Run, prepared: PreparedSet) -> dict[str, Any]:
    split = prepared.reported_split
    scores, loss = run.evaluate(prepared, split) if split else (None, None)
    return {
        "accuracy": scores and scores.overall,
        "loss": loss,
        "split": split,
        "metric": scores and scores.metric,
        "extractor": str(prepared.extractor),
    }
