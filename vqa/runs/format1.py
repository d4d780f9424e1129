"""The migration from format 1, whose model is one configuration of the present one."""

from typing import Any

MODEL: dict[str, Any] = {
    "text_layers": 0,
    "embedding_dim": 0,
    "box_geometry": False,
    "cells": ["none"],
    "sums": 0,
    "aligned_scores": False,
    "loss": "cross-entropy",
    "constants": {
        "token_dtype": "float32",
        "token_scorer_dim": 256,
        "token_glimpses": 2,
        "attention_bias_scales": [4.0, 16.0],
        "classifier_bias_scales": [10.0, 40.0],
        "classifier_gain": 8.0,
        "block_dropout": 0.1,
        "block_perceptron": [1000, 512],
    },
}
"""What format 1 did not record."""
_PREFIXES = {
    "question_mean": "text.mean",
    "question_std": "text.std",
    "pooling.": "text.scorer.",
    "projection.": "text.projection.",
    "region_mean": "embedding.mean",
    "attention.": "pooling.attention.",
    "log_prior": "prior",
}
_STORED_FLAGS = """reg select exhaustive tolerance penalty epochs batch-size lr text-lr group
    train-on patience heldout seed text-encoder attention-pooling gru-size answers fusion blocks
    attention-blocks rank glimpses normalize-attention hidden-dim dropout block-sizes"""


def manifest(stored: dict[str, Any]) -> dict[str, Any]:
    means = MODEL["constants"]["token_glimpses"] if stored["model"]["attention_pooling"] else 1
    return {
        **stored,
        "model": {**MODEL, **stored["model"]},
        "token_dim": stored["question_dim"] // means,
        "encoder_weights": [name for name in stored["encoder_weights"] if weight(name) == name],
        "checksums": {},
    }


def weight(name: str) -> str:
    """The present name of a weight. The token scorer has moved from the encoder to the model."""
    old = next((prefix for prefix in _PREFIXES if name.startswith(prefix)), None)
    return name if old is None else _PREFIXES[old] + name.removeprefix(old)


def flags(stored: dict[str, Any]) -> dict[str, Any]:
    """A run's settings file names every flag that its version had. Other files stay as they are."""
    if "cells" in stored or not stored.keys() >= set(_STORED_FLAGS.split()):
        return stored
    model = {name.replace("_", "-"): value for name, value in MODEL.items()}
    return {**model, "fit-heldout": False, "hints": False, **stored}
