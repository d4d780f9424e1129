from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from vqa.data import bank
from vqa.data.prepared import PREPARED, PreparedSet, write_prepared
from vqa.data.records import Question
from vqa.errors import UserError
from vqa.model import AnswerModel
from vqa.regions.base import ExtractorId, Regions
from vqa.training.settings import ModelSettings


def write(folder, features, overwrite=False):
    questions = [Question(n, "train", str(n), "q", ("a",)) for n in range(len(features))]
    items = ((str(n), Regions(f, np.zeros((len(f), 4)), (9, 9))) for n, f in enumerate(features))
    write_prepared(folder, questions, items, ExtractorId("test", "0", {}), overwrite)


@given(st.lists(st.integers(1, 6), min_size=2, max_size=5), st.booleans())
def test_ragged_regions_come_back_standardised_and_padded(tmp_path_factory, counts, resident):
    folder = tmp_path_factory.mktemp("set")
    features = [np.random.default_rng(n).normal(size=(c, 8)) for n, c in enumerate(counts)]
    write(folder, features)
    names, order = [str(n) for n in range(len(counts))], [1, 0, 1]
    with PreparedSet.open(folder).store() as store, pytest.MonkeyPatch.context() as patch:
        patch.setattr(bank, "CPU_BUDGET_BYTES", 10**9 * resident)
        assert np.array_equal(store.features("1"), features[1].astype(np.float16))
        batch, mask = bank.RegionBank(store, names, bank.mean_region(store, names)).batch(
            torch.tensor(order)
        )
    assert (mask is None) == (counts[0] == counts[1])
    for row, image in enumerate(order):
        centred = features[image] - np.concatenate(features).mean(0)
        expected = (centred - centred.mean(1, keepdims=True)) / centred.std(1, keepdims=True)
        found = batch[row] if mask is None else batch[row][mask[row]]
        assert_close(found.double(), torch.from_numpy(expected), atol=0.01, rtol=0)


def test_padding_does_not_change_an_answer(device):
    model = AnswerModel(5, 8, 7, ModelSettings(blocks=4, hidden_dim=16)).to(device).eval()
    question, regions = torch.randn(1, 5, device=device), torch.randn(1, 9, 8, device=device)
    mask = torch.arange(9, device=device)[None] < 2
    assert_close(model(question, regions, mask), model(question, regions[:, :2]))


def test_a_failed_write_leaves_the_old_set_and_nothing_else(tmp_path):
    write(tmp_path / "set", [np.ones((2, 3))])
    with pytest.raises(UserError, match="half precision"):
        write(tmp_path / "set", [np.ones((2, 3)), np.full((2, 3), 1e5)], overwrite=True)
    assert len(list((tmp_path / "set").iterdir())) == 3
    assert len(PreparedSet.open(tmp_path / "set").splits["train"]) == 1


def test_overwriting_needs_consent_and_keeps_the_users_files(tmp_path):
    (tmp_path / "set").mkdir()
    write(tmp_path / "set", [np.ones((2, 3))])
    (tmp_path / "set" / "notes.txt").write_text("mine")
    with pytest.raises(UserError, match="--overwrite"):
        write(tmp_path / "set", [np.ones((2, 3))] * 2)
    write(tmp_path / "set", [np.ones((2, 3))] * 2, overwrite=True)
    assert len(PreparedSet.open(tmp_path / "set").splits["train"]) == 2
    assert (tmp_path / "set" / "notes.txt").read_text() == "mine"
    with pytest.raises(UserError, match="is not a prepared set"):
        write(tmp_path, [np.ones((2, 3))], overwrite=True)


def test_the_working_directory_can_be_the_target_after_a_killed_job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("partial-0").mkdir()
    write(Path(), [np.ones((2, 3))])
    assert len(PreparedSet.open(Path()).splits["train"]) == 1


def test_two_writers_of_one_folder_both_keep_their_work(tmp_path):
    with (
        pytest.raises(UserError, match="partial"),
        PREPARED.create(tmp_path / "set", False) as slow,
    ):
        (slow / "work").touch()
        write(tmp_path / "set", [np.ones((2, 3))])
    assert (slow / "work").exists() and PreparedSet.open(tmp_path / "set")
