"""A run folder: a trained model, and all that it needs to answer questions."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import msgspec
import safetensors.torch
import torch

from vqa.accuracy import Scores, score
from vqa.data.prepared import PreparedSet
from vqa.errors import UserError
from vqa.examples import Examples
from vqa.files import FolderFormat, write_json
from vqa.fusions import FusionFactory, builtin_fusion
from vqa.model import AnswerModel
from vqa.regions.base import ExtractorId
from vqa.text.encoder import EncoderId, TextEncoder
from vqa.training.settings import ModelSettings

RUN = FolderFormat("run folder", "run.json", version=1, command="vqa train")
WEIGHTS = "model.safetensors"


class RunManifest(msgspec.Struct, kw_only=True):
    format: int = RUN.version
    data: str
    """Where the prepared set was at training time."""
    extractor: ExtractorId
    encoder: EncoderId
    question_dim: int
    region_dim: int
    model: ModelSettings
    custom_fusion: bool
    """Whether the layers came from a factory of the user's."""
    answers: list[str]


@dataclass(frozen=True)
class Run:
    manifest: RunManifest
    model: AnswerModel
    encoder: TextEncoder

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        write_json(folder / RUN.manifest, self.manifest)
        (folder / WEIGHTS).write_bytes(safetensors.torch.save(self.model.state_dict()))

    @classmethod
    def load(
        cls,
        folder: Path,
        device: torch.device | str = "cpu",
        fusion: FusionFactory = builtin_fusion,
    ) -> Self:
        manifest = RUN.read_manifest(folder, RunManifest)
        if manifest.custom_fusion and fusion is builtin_fusion:
            raise UserError(
                f"{folder} was trained with a custom fusion factory. "
                "Open it in Python with Run.load(folder, fusion=that_factory)."
            )
        sizes = manifest.question_dim, manifest.region_dim, len(manifest.answers)
        model = AnswerModel(*sizes, manifest.model, fusion)
        try:
            model.load_state_dict(safetensors.torch.load_file(folder / WEIGHTS))
        except (RuntimeError, safetensors.SafetensorError) as error:
            raise UserError(
                f"{folder / WEIGHTS} is damaged, or is not the model that {RUN.manifest} describes."
            ) from error
        encoder = TextEncoder(manifest.encoder.name, torch.device(device))
        if encoder.identity.weights != manifest.encoder.weights:
            raise UserError(
                f"The text encoder {manifest.encoder.name} has other weights than in training. Set "
                f"encoder.name in {folder / RUN.manifest} to a folder with the original model."
            )
        return cls(manifest, model.to(device).eval(), encoder)

    def evaluate(self, data: PreparedSet, split: str) -> tuple[Scores, float]:
        """The accuracy and the loss on a split."""
        if not data.extractor.matches(self.manifest.extractor):
            raise UserError(
                f"The model was trained on features from {self.manifest.extractor}, but "
                f"{data.folder} has features from {data.extractor}. Prepare it with the former."
            )
        questions, mean = data.answered(split), self.model.region_mean
        with data.store() as store:
            examples = Examples(questions, self.manifest.answers, self.encoder, store, mean)
            loss, predictions = examples.evaluate(self.model)
        return score(predictions, questions), loss
