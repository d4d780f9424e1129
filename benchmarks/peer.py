"""BLOCK's own code, loaded from its installed package as an oracle and a peer."""

import importlib.util
import sys
from functools import cache
from importlib.metadata import distribution
from types import ModuleType
from typing import Any
from unittest.mock import MagicMock

from torch import Tensor, nn

# The sizes of BLOCK's VQA v2 model.
BATCH, REGIONS, REGION_DIM, QUESTION_DIM, ANSWERS = 150, 36, 2048, 4800, 3000
CORE = {"mm_dim": 1600, "chunks": 18, "rank": 15}
ATTENTION = {"input_dims": [QUESTION_DIM, REGION_DIM], "output_dim": 1000, **CORE}
CLASSIFIER = {"input_dims": [QUESTION_DIM, 2 * REGION_DIM], "output_dim": ANSWERS, **CORE}

# What its two files import but do not use here: the old training framework, above all.
_STUBS = (
    "block block.models block.models.networks block.models.networks.fusions "
    "block.models.networks.fusions.factory skipthoughts bootstrap bootstrap.datasets "
    "bootstrap.lib bootstrap.lib.options"
)


@cache
def block_module(name: str) -> ModuleType:
    """`fusions.fusions` or `vqa_net`."""
    name = f"block.models.networks.{name}"
    path = distribution("block.bootstrap.pytorch").locate_file(name.replace(".", "/") + ".py")
    spec = importlib.util.spec_from_file_location(name, str(path))
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules.update({stub: MagicMock() for stub in _STUBS.split()})
    try:
        spec.loader.exec_module(module)
    finally:
        for stub in _STUBS.split():
            del sys.modules[stub]
    return module


def block_layer(**options: Any) -> nn.Module:
    return block_module("fusions.fusions").Block(**options)


class BlockModel(nn.Module):
    """BLOCK's VQA v2 attention and classifier, without its text encoder and with dropout off."""

    def __init__(self) -> None:
        super().__init__()
        network = block_module("vqa_net")
        network.factory_fusion = lambda options: block_layer(**options)
        self.attention = network.Attention(mlp_glimpses=2, fusion=ATTENTION)
        self.classifier = block_layer(**CLASSIFIER)

    def forward(self, question: Tensor, regions: Tensor) -> Tensor:
        return self.classifier([question, self.attention(question, regions)])
