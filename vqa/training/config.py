"""Settings as flags: presets, TOML files, and those that a run folder stores. No torch here."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Literal

import msgspec

from vqa.model.settings import ModelSettings
from vqa.runs import format1
from vqa.runs.folder import RUN, SETTINGS
from vqa.support.errors import UserError
from vqa.support.files import read_text, write_whole
from vqa.support.folders import Workspace
from vqa.support.options import portable_name
from vqa.training.settings import TrainSettings

Flags = dict[str, Any]
Preset = Literal["paper", "vqa2"]

STARTER: Flags = {"dropout": 0.1}  # Its 38,575 questions on drawn shapes do not overfit.
PRESETS: dict[str, Flags] = {
    "paper": {
        "text-encoder": "skip-thought",
        "text-lr": 1e-3,
        "normalize-attention": True,
        "embedding-dim": 0,
        "cells": ["none"],
        "sums": 0,
        "hints": False,
        "epochs": 12,
        "batch-size": 150,
        "answers": 3000,
        "dropout": 0.6,
        "penalty": "hirls",
        "select": "round",
        "reg": [5e-3, 7e-3, 1e-2],
    },
    "vqa2": {"weight-decay": 0.1, "reg": [5e-4]},
}
# These say how a run is carried out, so they may change when it resumes.
FREE = ("device", "accumulate", "compile", "checkpoint_seconds", "track")


def flags_of(settings: TrainSettings, model: ModelSettings) -> Flags:
    return _renamed({**asdict(settings), **asdict(model)})


def keywords_of(flags: Flags) -> Flags:
    return _renamed(flags, "-", "_")


def _renamed(values: Flags, old: str = "_", new: str = "-") -> Flags:
    """By the names of their flags, as TOML would give them back, and without those left open."""

    def plain(value: object) -> object:
        if isinstance(value, dict):
            return _renamed(value, old, new)
        return list(value) if isinstance(value, tuple) else value

    return {k.lower().replace(old, new): plain(v) for k, v in values.items() if v is not None}


def write_settings(path: Path, data: Path, settings: TrainSettings, model: ModelSettings) -> None:
    """A file for `vqa train --config`."""
    flags = {"data": str(data.resolve()), **flags_of(settings, model)}
    write_whole(path, msgspec.toml.encode({k: v for k, v in flags.items() if v != []}))


def read_settings(path: Path) -> Flags:
    """The values in a TOML file by the names of their flags. Paths in it start at the file."""
    try:
        values = msgspec.toml.decode(read_text(path))
    except (msgspec.DecodeError, RecursionError) as error:
        raise UserError(f"--config {path} is not a TOML file: {error}") from error
    flags = _renamed(format1.flags(_renamed(values)))
    for name in {"data", "out"} & flags.keys():
        flags[name] = str(path.parent / str(flags[name]))
    return flags


def stored_settings(run: Path) -> Flags:
    """Those of the interrupted run in this folder, else of the finished one, else none."""
    finished = [run / SETTINGS] if (run / RUN.manifest).exists() else []
    paths = (Workspace(run).progress / SETTINGS, *finished)
    return next((read_settings(path) for path in paths if path.exists()), {})


def settings_of(flags: Flags) -> tuple[TrainSettings, ModelSettings]:
    """The settings among these flags. Those that are absent keep their defaults."""
    values = keywords_of(flags)
    try:
        return msgspec.convert(values, TrainSettings), msgspec.convert(values, ModelSettings)
    except msgspec.ValidationError as error:
        raise UserError(f"These settings are not valid: {error}") from error


def resumed(
    stored: Flags, settings: TrainSettings, model: ModelSettings
) -> tuple[TrainSettings, ModelSettings]:
    """The stored settings, carried out as is now asked. Refuses any other difference."""

    def comparable(settings: TrainSettings, model: ModelSettings) -> Flags:
        encoder = model.text_encoder and portable_name(model.text_encoder)
        return flags_of(settings, replace(model, text_encoder=encoder))

    before, model_before = settings_of(stored)
    old = comparable(before, model_before)
    differences = [
        f"--{name} was {_shown(old.get(name))}, and is now {_shown(value)}"
        for name, value in comparable(settings, model).items()
        if name.replace("-", "_") not in FREE and value != old.get(name)
    ]
    if differences:
        raise UserError(f"Cannot resume with other settings: {'; '.join(differences)}.")
    return replace(before, **{name: getattr(settings, name) for name in FREE}), model_before


def _shown(value: object) -> str:
    return " ".join(map(str, value)) if isinstance(value, list) else str(value)
