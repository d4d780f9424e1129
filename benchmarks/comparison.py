"""The comparison table: every fusion, penalty and selection mode in the same training loop."""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cyclopts
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from benchmarks.baselines import FACTORIES, with_ranks
from benchmarks.harness import Bench, spread, with_flags
from vqa.accuracy.interval import interval
from vqa.training.config import Flags
from vqa.training.settings import ModelSettings, TrainSettings

OURS = "auto"
# Each search starts at the default, and follows the ladder while the held-out loss falls.
LADDERS = {
    "epochs": [2, 3, 5, 8, 12, 18, 27],
    "lr": [2.5e-4, 5e-4, 1e-3, 2e-3, 4e-3, 8e-3],
    "dropout": [0.0, 0.2, 0.4, 0.6, 0.75],
}
MIN_GAIN = 0.005


@dataclass(frozen=True)
class Row:
    label: str
    flags: Flags = field(default_factory=dict)
    factory: str = "btd"

    @property
    def prunes(self) -> bool:
        """Such a row searches its strength. The others search LADDERS in its place."""
        return "reg" in self.flags


AUTO, BLOCK = {"reg": ("auto",)}, {"fusion": "block"}
ROWS = {
    OURS: Row("btd-vqa, `--reg auto`", AUTO),
    "block": Row("BLOCK", {**BLOCK, "block_attention_sizes": (400, 8, 10)}),
    "small-block": Row(
        "small BLOCK", {**BLOCK, "block_sizes": (240, 6, 5), "block_attention_sizes": (64, 4, 5)}
    ),
    "same-size": Row("BTD at the learned ranks, from the start", factory="same-size"),
    "unpruned": Row("BTD, unpruned"),
    "mlb": Row("MLB", factory="mlb"),
    "mfb": Row("MFB", factory="mfb"),
    "mutan": Row("MUTAN", factory="mutan"),
    "mcb": Row("MCB", factory="mcb"),
    "concat": Row("concatenation", factory="concat"),
    "question-only": Row("question only", factory="question-only"),
    "group-lasso": Row("`--penalty group-lasso`", {**AUTO, "penalty": "group-lasso"}),
    "hirls": Row("`--penalty hirls`", {**AUTO, "penalty": "hirls"}),
    "accuracy": Row("`--select accuracy`", {**AUTO, "select": "accuracy"}),
    "round": Row("`--select round`", {"reg": (5e-4, 1e-3, 2e-3, 4e-3, 8e-3), "select": "round"}),
}


class Comparison:
    """Keeps each finished run in a folder, so that it can be stopped, or shared between jobs."""

    def __init__(self, data: Path, folder: Path) -> None:
        self.bench, self._folder = Bench(data, TrainSettings(), ModelSettings()), folder
        folder.mkdir(parents=True, exist_ok=True)

    def run(self, row: Row, flags: Flags, seed: int) -> dict[str, Any]:
        flags = {"reg": (0.0,), **row.flags, **flags, "seed": seed}
        settings, model = with_flags(flags)
        key = hashlib.sha256(repr((row.factory, settings, model)).encode()).hexdigest()[:16]
        if not (path := self._folder / f"{key}.json").exists():
            same = row.factory == "same-size"
            ranks = self.run(ROWS[OURS], {}, seed)["ranks"] if same else None
            factory = with_ranks(ranks) if ranks else FACTORIES[row.factory]
            path.write_text(
                json.dumps({**self.bench.run(settings, model, factory), "flags": flags})
            )
        return json.loads(path.read_text())

    def seeds(self, row: Row, count: int) -> tuple[Flags, list[dict[str, Any]]]:
        flags = {} if row.prunes else tune(lambda f: self.run(row, f, 0)["heldout_loss"])
        return flags, [self.run(row, flags, seed) for seed in range(count)]


def tune(heldout_loss: Callable[[Flags], float]) -> Flags:
    best = {"epochs": 12, "lr": TrainSettings.lr, "dropout": ModelSettings.dropout}
    for name, ladder in LADDERS.items():
        start = ladder.index(best[name])
        for values in (ladder[:start][::-1], ladder[start + 1 :]):
            for value in values:
                if heldout_loss(tried := {**best, name: value}) > heldout_loss(best) - MIN_GAIN:
                    break
                best = tried
            if best[name] != ladder[start]:
                break
    return best


def main(
    data: Path,
    /,
    *,
    out: Path,
    rows: Sequence[str] = tuple(ROWS),
    seeds: int = 3,
    picture: Path | None = None,
) -> None:
    """Print the table.

    Args:
        data: A prepared set.
        out: A folder for the results on this set. Runs that it holds are not repeated.
        rows: The rows to make.
        seeds: Runs for each row.
        picture: Draw accuracy against size into this file.
    """
    comparison, results = Comparison(data, out), {}
    images = [question.image for question in comparison.bench.reported.questions]
    print("| Model | Fusion parameters | Accuracy | Ours minus it | Loss | Seconds | Chosen |")
    print("|---" * 7 + "|")
    for name in rows:
        flags, runs = comparison.seeds(ROWS[name], seeds)
        results[name], paired = runs, ""
        if OURS in results and name != OURS:  # Each question's score is its mean over the seeds.
            ours, theirs = (np.mean([r["scores"] for r in results[n]], 0) for n in (OURS, name))
            paired = "{:+.1f} to {:+.1f}".format(*interval(ours - theirs, images))
        cells = [
            ROWS[name].label,
            f"{np.mean([run['fusion_params'] for run in runs]) / 1e6:.2f}M",
            spread(runs, "accuracy", "{:.1f}"),
            paired,
            spread(runs, "loss", "{:.3f}"),
            f"{np.mean([run['train_seconds'] for run in runs]):.0f}",
            ", ".join(f"{v:g}" for v in (flags.values() if flags else (r["reg"] for r in runs))),
        ]
        print(f"| {' | '.join(cells)} |", flush=True)
    if picture:
        draw(results, picture)


def draw(results: dict[str, list[dict[str, Any]]], path: Path) -> None:
    figure = Figure(figsize=(7, 3.4), layout="constrained")
    axes = figure.subplots()
    for name, runs in results.items():
        if name != OURS and (ROWS[name].prunes or name == "question-only"):
            continue
        size = np.mean([run["fusion_params"] for run in runs])
        values = [run["accuracy"] for run in runs]
        mean, color = np.mean(values), "tab:red" if name == OURS else "dimgrey"
        axes.errorbar(size, mean, np.std(values, ddof=len(values) > 1), fmt="o", color=color)
        label = "BTD, same size" if name == "same-size" else ROWS[name].label.replace("`", "")
        axes.annotate(label, (size, mean), (6, 3), textcoords="offset points", color=color, size=9)
    axes.set(xscale="log", xlabel="fusion parameters", ylabel="accuracy, %")
    axes.margins(x=0.12)
    axes.xaxis.set_major_formatter(EngFormatter())
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=130)


if __name__ == "__main__":
    app = cyclopts.App(default_parameter=cyclopts.Parameter(consume_multiple=True))
    app.default(main)
    app()
