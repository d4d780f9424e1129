import re
from pathlib import Path

from vqa.data.prepared import PreparedSet
from vqa.training.job import train
from vqa.training.settings import ModelSettings, TrainSettings

ROOT = Path(__file__).parent.parent


def test_the_library_examples_run(prepared, text_model, tmp_path):
    examples = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/library.md").read_text("utf-8"), re.S
    )
    names = {}
    for example in examples:
        exec(example, names)
    model = ModelSettings(text_encoder=str(text_model), hidden_dim=16)
    settings = TrainSettings(reg=(0,), epochs=1)
    summary = train(prepared, tmp_path, settings, model, fusion=names["mlb_classifier"])
    assert summary["ranks"]["classifier"] == [1] * 1200


def test_the_example_table_prepares(cli, vision_model, tmp_path):
    table = ROOT / "data/example/questions.csv"
    assert cli("prepare", table, "--out", tmp_path, "--regions", vision_model)[0] == 0
    splits = PreparedSet.open(tmp_path).splits
    assert {name: len(questions) for name, questions in splits.items()} == {"train": 12, "val": 6}
