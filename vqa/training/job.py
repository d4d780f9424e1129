"""From a prepared set to a run folder."""

import shutil
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from vqa.accuracy import score
from vqa.console import say
from vqa.data.prepared import PreparedSet
from vqa.device import explain_memory
from vqa.errors import UserError
from vqa.files import read_json, write_json
from vqa.folders import Workspace
from vqa.fusions import FusionFactory, builtin_fusion
from vqa.network import Network
from vqa.run import Run, RunManifest
from vqa.training.checkpoint import Progress
from vqa.training.cluster import Cluster
from vqa.training.config import RUN, SETTINGS, flags_of, resumed, stored_settings, write_settings
from vqa.training.corpus import Corpus
from vqa.training.history import Candidate
from vqa.training.selection import select
from vqa.training.settings import ModelSettings, TrainSettings
from vqa.training.sweep import Sweep


def train(
    data: Path,
    out: Path,
    settings: TrainSettings | None = None,
    model_settings: ModelSettings | None = None,
    *,
    fusion: FusionFactory = builtin_fusion,
    overwrite: bool = False,
    resume: bool = False,
) -> dict[str, Any]:
    """Train on the prepared set `data`, write the run folder `out`, and return its summary.

    Of several processes, only the first writes. The others return an empty summary.
    """
    settings, model_settings = settings or TrainSettings(), model_settings or ModelSettings()
    if model_settings.text_encoder == "gru" and not settings.text_lr:
        raise UserError("--text-encoder gru starts from random weights, so it needs --text-lr.")
    if resume and overwrite:
        raise UserError("--resume goes on with a run, and --overwrite discards it. Pass one.")
    prepared, space = PreparedSet.open(data), Workspace(out)
    cluster, fingerprint = Cluster(settings, space.output / "logs"), prepared.fingerprint()
    with ExitStack() as folder, explain_memory("Lower --batch-size, or raise --accumulate."):
        if stored := cluster.from_first(lambda: stored_settings(out) if resume else None):
            settings = resumed(
                stored, replace(settings, precision=cluster.precision), model_settings
            )
            if cluster.from_first(lambda: not (space.progress / SETTINGS).exists()):
                cluster.close()
                return _finished_summary(out, fingerprint) if cluster.is_first else {}
        progress = cluster.from_first(lambda: _open(folder, out, overwrite, bool(stored)))
        corpus = Corpus.build(prepared, settings, model_settings, cluster.device)
        inputs = {"--data": fingerprint, "--text-encoder": corpus.encoder.identity.weights}
        _check_inputs(progress.inputs or inputs, inputs)
        progress.inputs = inputs
        if split := prepared.reported_split(
            settings.train_on
        ):  # A fault must show before training.
            corpus.encoder.check(question.text for question in prepared.splits[split])
        rows = len(corpus.train.answerable)
        say(
            f"Training on {rows:,} questions with {len(corpus.train.answers):,} answers, on "
            f"{cluster.device.type} in {cluster.precision}"
            f"{f', in {cluster.size} processes' * (cluster.size > 1)}; "
            f"{len(corpus.heldout.questions):,} questions are held out."
        )
        model_settings = replace(model_settings, text_encoder=corpus.encoder.identity.name)
        settings = replace(
            settings,
            epochs=settings.epochs_for(rows),
            precision=cluster.precision,
            group=corpus.group,
        )
        encoder = corpus.encoder
        stored_body = encoder.tunable() if settings.text_lr or encoder.identity.words else {}
        manifest = RunManifest(
            data=str(data.resolve()),
            data_fingerprint=fingerprint,
            trained_on=list(settings.train_on),
            extractor=prepared.extractor,
            encoder=corpus.encoder.identity,
            encoder_weights=[*stored_body, *encoder.head()],
            question_dim=corpus.encoder.dim,
            region_dim=prepared.store.dim,
            model=model_settings,
            custom_fusion=fusion is not builtin_fusion,
            answers=list(corpus.train.answers),
        )

        def keep(candidate: Candidate, network: Network) -> None:
            run = Run(manifest, network.model, network.encoder or encoder)
            run.save(space.progress / "candidates" / candidate.name)

        if cluster.is_first:
            write_settings(space.progress / SETTINGS, data, settings, model_settings)
        cluster.start_tracking("btd-vqa", flags_of(settings, model_settings))
        new_network = partial(corpus.new_network, settings, model_settings, fusion)
        try:
            trained = Sweep(
                corpus, settings, cluster, new_network, keep, space.progress, progress
            ).run()
        finally:
            cluster.close()
        del corpus, new_network  # Its features make room for those of the reported split.
        if not cluster.is_first:
            return {}
        chosen = _choose(trained, settings, space)
        run = Run.load(space.progress / "candidates" / chosen.name, cluster.device, fusion)
        return _write_results(space, run, chosen, trained, prepared, settings)


def _open(folder: ExitStack, out: Path, overwrite: bool, resume: bool) -> Progress:
    space = folder.enter_context(RUN.create(out, overwrite or resume))
    if resume:
        return Progress.load(space.progress)
    if (space.progress / SETTINGS).exists() and not overwrite:
        raise UserError(f"{out} holds an interrupted run. Pass --resume, or --overwrite.")
    space.clear()
    return Progress()


def _check_inputs(before: dict[str, str], now: dict[str, str]) -> None:
    if changed := [flag for flag in before if before[flag] != now[flag]]:
        raise UserError(f"Cannot resume: {changed[0]} has other content than when the run began.")


def _finished_summary(out: Path, fingerprint: str) -> dict[str, Any]:
    before = RUN.read_manifest(out, RunManifest).data_fingerprint
    _check_inputs({"--data": before}, {"--data": fingerprint})
    say(f"{out} is finished already.")
    return read_json(out / "summary.json", dict[str, Any], "a run's summary")


def _choose(trained: list[Candidate], settings: TrainSettings, space: Workspace) -> Candidate:
    if any(candidate.finished for candidate in trained):
        return select(trained, settings)
    if any(candidate.history for candidate in trained):
        kept = f" The last good weights are in {space.progress / 'candidates'}."
    else:
        kept = ""
        space.clear()
    raise UserError(f"No model finished, as {trained[0].stopped}. Lower --lr.{kept}")


def _write_results(
    space: Workspace,
    run: Run,
    chosen: Candidate,
    trained: list[Candidate],
    prepared: PreparedSet,
    settings: TrainSettings,
) -> dict[str, Any]:
    from vqa.report import write_report

    finished = sorted((c for c in trained if c.finished), key=lambda candidate: candidate.reg)
    scores = loss = None
    if split := prepared.reported_split(settings.train_on):
        loss, predictions = run.predict(prepared, split, settings.part_size)
        scores = score(predictions, prepared.splits[split])
    walked = settings.select != "round" and settings.reg != ("auto",) and bool(run.model.ranks)
    summary = {
        "accuracy": scores and scores.overall,
        "loss": loss,
        "split": split,
        "metric": scores and scores.metric,
        "extractor": str(prepared.extractor),
        **chosen.summary(),
        "fusion_params_start": chosen.start_size,
        "total_params": sum(parameter.numel() for parameter in run.model.parameters()),
        "candidates": [candidate.summary() for candidate in finished],
        "failed": [{"reg": c.reg, "cause": c.stopped} for c in trained if not c.finished],
        "skipped": sorted({*map(float, settings.reg)} - {c.reg for c in trained}) if walked else [],
        "ranks": run.model.ranks,
    }
    folder = space.output
    shutil.copytree(space.progress / "candidates", folder / "candidates", dirs_exist_ok=True)
    shutil.copy(space.progress / SETTINGS, folder)
    run.save(folder)
    write_json(folder / "summary.json", summary)
    histories = [
        {"reg": c.reg, "epochs": list(map(asdict, c.history)), "rounds": c.rounds} for c in trained
    ]
    write_json(folder / "history.json", histories)
    write_report(folder / "report.html", summary, finished, chosen, scores)
    return summary
