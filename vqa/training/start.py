"""A start from a trained model: --init."""

from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from fusion import BTDFusion
from vqa.data.prepared import PreparedSet
from vqa.data.seen import Fitted
from vqa.model.answer import AnswerModel, FusionFactory, uncalibrated
from vqa.model.ensemble import members_of
from vqa.model.settings import ModelSettings
from vqa.runs.run import Run
from vqa.support.errors import UserError
from vqa.support.options import portable_name

FREE = ("answers", "dropout")  # The model's settings that may differ from those of its start.
DESCRIPTION = "_extra_state"
GROWTH = 0.25  # The share of a layer's starting blocks that is added afresh.
NEW_OUTPUT = 0.1  # New blocks start with this share of the usual weights to the output.


@dataclass(frozen=True)
class Start:
    run: Run
    fitted: Fitted

    @classmethod
    def load(
        cls, folder: Path, data: PreparedSet, device: torch.device, fusion: FusionFactory
    ) -> Self:
        run = Run.load(folder, device, fusion)
        run.require_features(data)
        if not (fitted := run.fitted(data)):
            raise UserError(
                f"--init {folder} has no record of what it was trained on, so no test would be "
                f"sure to be new to it. Restore its training set at {run.manifest.data}."
            )
        return cls(run, fitted)

    @property
    def model(self) -> AnswerModel:
        """Of an ensemble, the first."""
        return members_of(self.run.model)[0]

    def settings(self, given: ModelSettings) -> ModelSettings:
        """The trained model's. A flag that asks for another model is refused."""
        kept = replace(self.run.manifest.model, **{name: getattr(given, name) for name in FREE})
        given = replace(
            given, text_encoder=given.text_encoder and portable_name(given.text_encoder)
        )
        for field in fields(given):
            if getattr(given, field.name) not in (field.default, was := getattr(kept, field.name)):
                raise UserError(f"--{field.name.replace('_', '-')} is {was} in the run of --init.")
        return kept

    def fill(self, model: AnswerModel) -> None:
        """Give a fresh model the trained weights. Its answers begin with the trained model's."""
        old = {k: v for k, v in self.model.state_dict().items() if not k.startswith("hints.")}
        fresh = model.state_dict()
        for name, layer in model.named_modules():
            if isinstance(layer, BTDFusion):
                keys = {key: f"{name}.{key}" for key in layer.state_dict()}
                grown = _grown({key: old[full] for key, full in keys.items()}, layer)
                for key, value in grown.items():
                    old[keys[key]] = value
                    fresh[keys[key]] = value.new_zeros(len(value), *fresh[keys[key]].shape[1:])
        priors = [torch.zeros_like(model.prior), model.prior.exp()]
        for name, value in old.items():
            if not name.endswith(DESCRIPTION):  # New answers keep their fresh values.
                fresh[name] = fresh[name].clone()
                fresh[name][tuple(map(slice, value.shape))] = value
        priors[0][: len(old["prior"])] = old["prior"].exp()
        fresh["prior"] = torch.stack(priors).mean(0).log()
        model.load_state_dict(fresh | uncalibrated())


def _grown(old: dict[str, Tensor], fresh: BTDFusion) -> dict[str, Tensor]:
    """The rows of a trained layer, followed by those of some fresh blocks."""
    new, blocks = fresh.state_dict(), len(old["c"])
    count = min(round(GROWTH * len(fresh.c)), max(0, len(fresh.c) - blocks))
    columns = fresh.block_index < count
    others = "c", "bias", "block_index", DESCRIPTION
    added = {key: rows[columns] for key, rows in new.items() if key not in others}
    added["block_index"] = fresh.block_index[columns] + blocks
    added["c"] = NEW_OUTPUT * new["c"][:count, : old["c"].shape[1]]
    return {key: torch.cat([old[key], rows]) for key, rows in added.items()}
