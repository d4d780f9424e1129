"""Results, as they appear on standard output."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from vqa.accuracy import Scores
from vqa.accuracy.metric import METRIC_NAMES


def print_scores(
    scores: Scores, as_json: bool, question_ids: Sequence[int] | None = None, **context: str
) -> None:
    if as_json:
        figures = {**scores.to_json(), **context}
        if question_ids:
            figures["perQuestion"] = dict(zip(question_ids, scores.per_question, strict=True))
        print(json.dumps(figures))
        return
    print(f"overall: {scores.overall:.2f} ({METRIC_NAMES[scores.metric]})")
    for kind, value in sorted(scores.per_answer_type.items()):
        print(f"  {kind}: {value:.2f}")
    for name, text in context.items():
        print(f"{name}: {text}")


def print_summary(summary: Mapping[str, Any], folder: Path) -> None:
    for candidate in summary["candidates"]:
        print(
            f"reg {candidate['reg']:g}: held-out loss {candidate['heldout_loss']:.4f}, "
            f"held-out accuracy {candidate['heldout_accuracy']:.2f}, "
            f"{candidate['fusion_params']:,} fusion parameters"
            + (" (kept)" if candidate["reg"] == summary["reg"] else "")
        )
    if summary["split"]:
        metric = METRIC_NAMES[summary["metric"]]
        print(f"{summary['split']} accuracy: {summary['accuracy']:.2f} ({metric})")
    else:
        print("accuracy: not measured, as the set has no test or val split with answers")
    start, end = summary["fusion_params_start"], summary["fusion_params"]
    print(f"fusion parameters: {start:,} -> {end:,} ({start / end:.1f} times fewer)")
    print(f"extractor: {summary['extractor']}")
    print(f"run folder: {folder}")
    print(f"report: {folder / 'report.html'}")
