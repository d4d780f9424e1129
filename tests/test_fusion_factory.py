import json

import pytest
import torch
from torch.testing import assert_close

from benchmarks.baselines import FACTORIES, Mcb
from vqa.data.prepared import PreparedSet
from vqa.inference.evaluation import evaluate
from vqa.model.settings import ModelSettings
from vqa.runs.run import Run
from vqa.support.errors import UserError
from vqa.training.job import train
from vqa.training.settings import TrainSettings


def test_block_trains_and_loads_from_the_command_line(cli, train_command, tmp_path):
    sizes = ["--block-sizes", 32, 3, 2, "--block-attention-sizes", 16, 2, 2]
    flags = ["--fusion", "block", *sizes, "--reg", 1e-3, 1e-2, "--epochs", 60, "--lr", 0.01]
    assert cli(*train_command, "--out", tmp_path, *flags)[0] == 0
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["accuracy"] > 90 and len(summary["candidates"]) == 1
    assert json.loads(cli("evaluate", tmp_path, "--json")[1])["overall"] == summary["accuracy"]


@pytest.mark.parametrize("name", [name for name in FACTORIES if name != "btd"])
def test_each_baseline_learns_through_the_factory(name, prepared, text_model, tmp_path):
    model = ModelSettings(text_encoder=str(text_model), hidden_dim=16)
    settings = TrainSettings(reg=(0,), epochs=10, batch_size=32, hints=False)
    summary = train(prepared, tmp_path, settings, model, fusion=FACTORIES[name])
    assert (summary["accuracy"] > 70) == (name != "question-only")
    with pytest.raises(UserError, match="custom fusion"):
        Run.load(tmp_path)
    scores, _ = evaluate(Run.load(tmp_path, fusion=FACTORIES[name]), PreparedSet.open(prepared))
    assert scores.overall == summary["accuracy"]


def test_mcb_is_the_count_sketch_of_the_outer_product():
    layer, x, y = Mcb((7, 6), 2, buckets=11), torch.randn(7), torch.randn(6)
    buckets = (layer.x.bucket[:, None] + layer.y.bucket) % 11
    products = torch.outer(x * layer.x.sign, y * layer.y.sign)
    assert_close(layer.sketch(x, y), buckets.flatten().bincount(products.flatten(), 11))
