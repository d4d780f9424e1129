"""The commands. Their docstrings are the help text."""

import itertools
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from vqa.cli.output import print_scores, print_summary
from vqa.console import say
from vqa.errors import UserError
from vqa.options import Device
from vqa.regions.settings import RegionSettings
from vqa.training.settings import ModelSettings, TrainSettings


def prepare(
    source: Path,
    /,
    *,
    out: Path,
    overwrite: bool = False,
    regions: Annotated[RegionSettings | None, Parameter(name="*", group="Regions")] = None,
) -> None:
    """Turn questions and photos into a prepared set.

    Args:
        source: A folder of official VQA v2 files, or a table (CSV, TSV or JSON Lines) with the
            columns image, question, answer and optionally split.
        out: The folder to create.
        overwrite: Replace the prepared set in that folder.
    """
    from vqa.data import prepare

    prepare.prepare(prepare.read_source(source), out, regions or RegionSettings(), overwrite)
    print(out)


def train(
    *,
    data: Path | None = None,
    out: Path | None = None,
    overwrite: bool = False,
    config: Path | None = None,  # `main` reads it, and parses the command again on top of it.
    settings: Annotated[TrainSettings | None, Parameter(name="*", group="Training")] = None,
    model: Annotated[ModelSettings | None, Parameter(name="*", group="Model")] = None,
) -> None:
    """Train, prune and score a model.

    Args:
        data: A prepared set. Default: the starter set, easy-VQA, with --dropout 0.1.
        out: The run folder to create. Default: a new folder under runs/.
        overwrite: Replace the run in that folder.
        config: A TOML file of flags, such as a run's settings.toml. The command line overrides it.
    """
    from vqa.data import starter
    from vqa.run import RUN
    from vqa.training import sweep

    settings = settings or TrainSettings()
    if out is None:
        name = (data or starter.FOLDER).resolve().name
        folders = (Path("runs", f"{name}-{number}") for number in itertools.count(1))
        out = next(folder for folder in folders if not folder.exists())
    RUN.check_target(out, overwrite)
    prepared = data or starter.starter_set(settings.device)
    print_summary(sweep.train(prepared, out, settings, model, overwrite=overwrite), out)
    if data is None:
        say(starter.NOTICE)


def evaluate(
    run: Path,
    /,
    *,
    data: Path | None = None,
    split: str | None = None,
    json: bool = False,
    device: Device = "auto",
) -> None:
    """Score a trained model on a split of a prepared set.

    Args:
        run: A run folder.
        data: A prepared set. Default: the one that the model was trained on.
        split: Default: test if it has answers, else val.
        json: Print JSON.
        device: Where the model runs; auto takes CUDA if there is one.
    """
    from vqa.data.prepared import PreparedSet
    from vqa.device import choose_device
    from vqa.run import Run

    loaded = Run.load(run, choose_device(device))
    if data is None:
        data = Path(loaded.manifest.data)
        if not data.is_dir():
            raise UserError(f"The set that {run} was trained on is not at {data}. Pass --data.")
    prepared = PreparedSet.open(data)
    if (split := split or prepared.reported_split) is None:
        raise UserError(f"{data} has no test or val split with answers. Name one with --split.")
    scores, _ = loaded.evaluate(prepared, split)
    print_scores(scores, json, split=split, extractor=str(prepared.extractor))


def score(*, annotations: Path, results: Path, json: bool = False) -> None:
    """Compute the official VQA accuracy of a results file.

    Args:
        annotations: An annotations file in the official format.
        results: A JSON list with a question_id and an answer for each annotated question.
        json: Print JSON.
    """
    from vqa import accuracy
    from vqa.data.official import read_annotations, read_results

    questions = read_annotations(annotations)
    ids = [question.question_id for question in questions]
    print_scores(accuracy.score(read_results(results, ids), questions), json, ids)
