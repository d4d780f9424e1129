"""The comparison table: our model, its controls and its peers, on one prepared set."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

import cyclopts
import numpy as np

from benchmarks.baselines import FACTORIES, blind, start_at
from benchmarks.harness import Bench, spread, with_flags
from benchmarks.mcan import train_mcan
from vqa.accuracy.interval import interval
from vqa.training.config import PRESETS, Flags

OURS = "default"
BLOCK_SIZES = {  # The mm_dim, chunks and rank of the classifier, and of the layers on regions.
    "tiny": ((120, 4, 5), (32, 2, 5)),
    "small": ((240, 6, 5), (64, 4, 5)),
    "medium": ((600, 10, 10), (160, 4, 10)),
    "large": ((1600, 18, 15), (400, 8, 10)),
    "published": ((1600, 18, 15), (1600, 18, 15)),
}
# Each search starts nearest to our default, and follows the ladder while the held-out loss falls.
LADDERS: dict[str, list[Any]] = {
    "epochs": [1, 2, 3, 5, 8, 12, 18, 27, 40],
    "dropout": [0.0, 0.15, 0.3, 0.45, 0.6, 0.75, 0.85, 0.92],
    "size": list(BLOCK_SIZES),
    "lr": [2.5e-4, 5e-4, 1e-3, 2e-3, 4e-3, 8e-3, 1.6e-2],
}
MIN_GAIN = 0.005
ONCE = {"fit_heldout": False}


@dataclass(frozen=True)
class Row:
    label: str
    flags: Flags = field(default_factory=dict)
    factory: str = "btd"
    searches: bool = True
    """Whether it searches LADDERS. Our own rows take their flags as they are."""


PLAIN, NO_CELLS = {"reg": (0.0,)}, {"reg": (0.0,), "cells": ("none",)}
ROWS = {
    OURS: Row("btd-vqa, `--reg 1e-3`", searches=False),
    "vqa2": Row("btd-vqa, `--preset vqa2`", PRESETS["vqa2"], searches=False),
    "mcan": Row("MCAN-small", factory="mcan", searches=False),
    "block": Row("BLOCK's layers", {**PLAIN, "fusion": "block", "size": "small"}),
    "same-size": Row("the learned sizes, from the start", PLAIN, "same-size"),
    "unpruned": Row("unpruned", PLAIN),
    "question-only": Row("question only", {**NO_CELLS, "aligned_scores": False}, "question-only"),
    **{name: Row(name, NO_CELLS, name) for name in ("concat", "mlb", "mfb", "mutan", "mcb")},
}


class Comparison:
    """Keeps each finished run in a folder, so that it can be stopped, or shared between jobs."""

    def __init__(self, data: Path, folder: Path, text_encoder: str | None = None) -> None:
        @cache
        def bench(text_layers: int | None) -> Bench:
            flags = {"text_encoder": text_encoder, "text_layers": text_layers}
            return Bench(data, *with_flags(flags))

        self.bench, self._benches, self._folder = bench(None), bench, folder
        folder.mkdir(parents=True, exist_ok=True)

    def run(self, row: Row, flags: Flags, seed: int) -> dict[str, Any]:
        flags = {**row.flags, **flags, "seed": seed}
        if size := flags.pop("size", None):
            flags["block_sizes"], flags["block_attention_sizes"] = BLOCK_SIZES[size]
        bench = self._benches(flags.get("text-layers"))
        settings = with_flags(flags, bench.corpus.settings, bench.corpus.model_settings)
        facts = bench.data.fingerprint(), row.factory, settings
        path = self._folder / f"{hashlib.sha256(repr(facts).encode()).hexdigest()[:16]}.json"
        if not path.exists():
            if row.factory == "mcan":
                result = train_mcan(bench, seed)
            elif row.factory == "same-size":
                ranks = self.run(ROWS[OURS], {}, seed)["ranks"]
                result = bench.run(flags, alter=partial(start_at, ranks=ranks))
            else:
                with blind() if row.factory == "question-only" else nullcontext():
                    result = bench.run(flags, FACTORIES[row.factory])
            path.write_text(json.dumps({**result, "row": row.label, "flags": flags}))
        return json.loads(path.read_text())

    def search(self, row: Row, names: Sequence[str]) -> Flags:
        corpus = self.bench.corpus
        defaults = {**vars(corpus.settings), **vars(corpus.model_settings)}
        start = {
            name: row.flags.get(name) or min(LADDERS[name], key=lambda v: abs(v - defaults[name]))
            for name in names
            if row.searches and name in defaults | row.flags
        }
        return tune(start, partial(self.heldout_loss, row))

    def heldout_loss(self, row: Row, flags: Flags) -> float:
        return self.run(row, flags | ONCE, 0)["heldout_loss"]


def tune(best: Flags, heldout_loss: Callable[[Flags], float]) -> Flags:
    for name in list(best):
        ladder = LADDERS[name]
        start = ladder.index(best[name])
        for values in (ladder[start + 1 :], ladder[:start][::-1]):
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
    rows: Sequence[str] = (OURS, "block", "same-size", "unpruned", "question-only"),
    seeds: int = 3,
    search: Sequence[str] = tuple(LADDERS),
    among: str | None = None,
    text_encoder: str | None = None,
) -> None:
    """Print the table.

    Args:
        data: A prepared set.
        out: A folder for the results. Runs that it holds are not repeated.
        rows: The rows to make.
        seeds: Runs for each row.
        search: What the rows of other models search, in this order.
        among: In place of the search, a JSON list of settings, of which they take the best.
        text_encoder: As for `vqa train`.
    """
    comparison = Comparison(data, out, text_encoder)
    comparison.bench.encode()
    questions = comparison.bench.questions
    images = [comparison.bench.data.content[question.image] for question in questions]
    types = sorted({question.answer_type for question in questions} - {None}, reverse=True)
    titles = ["Model", "Trained parameters", "Accuracy", *types, "Ours minus it", "Loss", "Seconds"]
    print(f"| {' | '.join(titles)} | Found by the search |\n" + "|---" * (len(titles) + 1) + "|")
    results: dict[str, np.ndarray] = {}
    for name in rows:
        if among and ROWS[name].searches:
            flags, *others = given = json.loads(among)
            flags = (
                min(given, key=partial(comparison.heldout_loss, ROWS[name])) if others else flags
            )
        else:
            flags = comparison.search(ROWS[name], search)
        runs = [comparison.run(ROWS[name], flags, seed) for seed in range(seeds)]
        results[name], paired = np.mean([run["scores"] for run in runs], 0), ""
        if OURS in results and name != OURS:
            paired = "{:+.1f} to {:+.1f}".format(*interval(results[OURS] - results[name], images))
        cells = [
            ROWS[name].label,
            f"{_mean(runs, 'total_params') / 1e6:.2f}M",
            spread(runs, "accuracy", "{:.2f}"),
            *(f"{_mean(runs, kind):.1f}" for kind in types),
            paired,
            f"{_mean(runs, 'loss'):.3f}",
            f"{_mean(runs, 'train_seconds'):.1f}",
            ", ".join(f"{flag} {value}" for flag, value in flags.items()),
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


def _mean(runs: Sequence[Mapping[str, Any]], name: str) -> float:
    return float(np.mean([run[name] for run in runs]))


if __name__ == "__main__":
    app = cyclopts.App(default_parameter=cyclopts.Parameter(consume_multiple=True))
    app.default(main)
    app()
