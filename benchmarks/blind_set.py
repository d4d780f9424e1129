"""A prepared set with blank images, for measuring on VQA questions whose photos are not at hand."""

import gzip
import json
from pathlib import Path

import cyclopts
import numpy as np

from vqa.data.prepared import write_prepared
from vqa.data.records import Question
from vqa.data.splits import set_aside
from vqa.regions.base import ExtractorId, Regions


def main(questions: Path, annotations: Path, /, *, out: Path, share: float = 1.0) -> None:
    """Make the set, with one train split.

    Args:
        questions: A gzipped questions file in the official format.
        annotations: Its gzipped annotations.
        out: The folder to create.
        share: Keep the questions of this share of the images.
    """
    asked, notes = (json.loads(gzip.decompress(p.read_bytes())) for p in (questions, annotations))
    texts = {item["question_id"]: item["question"] for item in asked["questions"]}
    images = {str(note["image_id"]) for note in notes["annotations"]}
    images = set_aside(images, share) if share < 1 else images
    rows = [
        Question(
            note["question_id"],
            "train",
            str(note["image_id"]),
            texts[note["question_id"]],
            tuple(item["answer"] for item in note["answers"]),
        )
        for note in notes["annotations"]
        if str(note["image_id"]) in images
    ]
    blank = Regions(np.zeros((1, 8)), np.zeros((1, 4)), (1, 1))
    regions = ((image, blank) for image in sorted(images))
    write_prepared(out, rows, regions, ExtractorId.imported("blank images", 8))


if __name__ == "__main__":
    cyclopts.run(main)
