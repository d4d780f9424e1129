"""Accuracy and size over several seeds, through the same function as `vqa train`."""

import statistics
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import cyclopts

from benchmarks.baselines import FACTORIES
from vqa.training.settings import ModelSettings, TrainSettings
from vqa.training.sweep import train

COLUMNS = {
    "accuracy": "{:.1f}",
    "loss": "{:.3f}",
    "heldout_accuracy": "{:.1f}",
    "heldout_loss": "{:.3f}",
    "columns": "{:,.0f}",
    "fusion_params": "{:,.0f}",
    "train_seconds": "{:.0f}",
}


def main(
    data: Path,
    /,
    *,
    seeds: int = 3,
    baseline: str = "btd",
    settings: Annotated[TrainSettings | None, cyclopts.Parameter(name="*")] = None,
    model: Annotated[ModelSettings | None, cyclopts.Parameter(name="*")] = None,
) -> None:
    """Print one row for each --reg: the mean and the standard deviation over seeds.

    Args:
        data: A prepared set.
        seeds: Runs for each row.
        baseline: btd, mlb, mfb, mutan, mcb, concat or question-only. Give baselines --reg 0.
    """
    settings = settings or TrainSettings()
    label = model.fusion if model and baseline == "btd" else baseline
    print("| fusion | reg | " + " | ".join(COLUMNS) + " |")
    for reg in settings.reg:
        runs = []
        for seed in range(settings.seed, settings.seed + seeds):
            with tempfile.TemporaryDirectory() as out:
                one = replace(settings, reg=(reg,), seed=seed)
                runs.append(train(data, Path(out, "run"), one, model, fusion=FACTORIES[baseline]))
        cells = [_spread([run[name] for run in runs], form) for name, form in COLUMNS.items()]
        print(f"| {label} | {reg} | " + " | ".join(cells) + " |", flush=True)


def _spread(values: list[float | None], form: str) -> str:
    if None in values:
        return "-"
    deviation = f" ± {form.format(statistics.stdev(values))}" if len(values) > 1 else ""
    return form.format(statistics.mean(values)) + deviation


if __name__ == "__main__":
    app = cyclopts.App(default_parameter=cyclopts.Parameter(consume_multiple=True))
    app.default(main)
    app()
