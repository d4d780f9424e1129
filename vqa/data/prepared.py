"""A prepared set: questions, region features, and the identity of their extractor."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import msgspec

from vqa.data.records import Question
from vqa.data.store import FeatureStore, write_store
from vqa.errors import UserError
from vqa.files import FolderFormat, write_json
from vqa.regions.base import ExtractorId, Regions

PREPARED = FolderFormat("prepared set", "prepared.json", version=1, command="vqa prepare")
QUESTIONS = "questions.jsonl"
FEATURES = "features.h5"


class _Manifest(msgspec.Struct):
    format: int
    extractor: ExtractorId
    feature_dim: int
    questions: int


@dataclass(frozen=True)
class PreparedSet:
    folder: Path
    extractor: ExtractorId
    splits: dict[str, list[Question]]

    @classmethod
    def open(cls, folder: Path) -> Self:
        manifest = PREPARED.read_manifest(folder, _Manifest)
        path = folder / QUESTIONS
        damaged = f"{path} is damaged. Prepare the set again."
        try:
            questions = msgspec.json.Decoder(Question).decode_lines(path.read_bytes())
        except msgspec.DecodeError as error:
            raise UserError(damaged) from error
        if len(questions) != manifest.questions:
            raise UserError(damaged)
        splits: dict[str, list[Question]] = {}
        for question in questions:
            splits.setdefault(question.split, []).append(question)
        return cls(folder, manifest.extractor, splits)

    def store(self) -> FeatureStore:
        return FeatureStore(self.folder / FEATURES)

    def answered(self, split: str) -> list[Question]:
        """The questions of a split, which must exist and have answers."""
        if split not in self.splits:
            raise UserError(f"{self.folder} has no {split} split, only {', '.join(self.splits)}.")
        if not self._has_answers(split):
            raise UserError(f"The {split} split of {self.folder} has questions without answers.")
        return self.splits[split]

    @property
    def reported_split(self) -> str | None:
        """The split whose accuracy is reported: test if it has answers, else val."""
        return next((split for split in ("test", "val") if self._has_answers(split)), None)

    def _has_answers(self, split: str) -> bool:
        return split in self.splits and all(question.answers for question in self.splits[split])


def write_prepared(
    folder: Path,
    questions: Sequence[Question],
    regions: Iterable[tuple[str, Regions]],
    extractor: ExtractorId,
    overwrite: bool = False,
) -> None:
    with PREPARED.create(folder, overwrite) as staging:
        dim = write_store(staging / FEATURES, regions)
        (staging / QUESTIONS).write_bytes(msgspec.json.Encoder().encode_lines(questions))
        manifest = _Manifest(PREPARED.version, extractor, dim, len(questions))
        write_json(staging / PREPARED.manifest, manifest)
