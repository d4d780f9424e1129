"""Hints: their tables against dense arithmetic, and what they add on planted sets."""

import numpy as np
import pytest
import torch
from conftest import COLORS, QUESTIONS, signal_at, write_bert
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.testing import assert_close
from transformers import AutoModel

import vqa
from vqa.data.prepared import PreparedSet, write_prepared
from vqa.data.records import Question
from vqa.model.ensemble import members_of
from vqa.model.examples import Examples
from vqa.model.hints import Space
from vqa.model.text.encoder import present
from vqa.regions.base import ExtractorId, Regions
from vqa.runs.run import Run
from vqa.support.errors import Interrupted
from vqa.training.hints import whiten

DIM, KINDS = 48, 150
SIZES = {"blocks": 8, "attention_blocks": 2, "cell_blocks": 2, "hidden_dim": 16, "embedding_dim": 8}


def written(folder, rows):
    """`rows` has the split, the text, the answer and the regions of each question."""
    questions = [
        Question(n, split, str(n), text, (a,)) for n, (split, text, a, _) in enumerate(rows)
    ]
    regions = (
        (str(n), Regions(row[3], np.zeros((len(row[3]), 4)), (1, 1))) for n, row in enumerate(rows)
    )
    write_prepared(folder, questions, regions, ExtractorId.imported("", DIM))
    return folder


@pytest.fixture(scope="module")
def rare(tmp_path_factory):
    """Each answer has four training photos. What tells them apart is faint beside the rest."""
    generator = np.random.default_rng(0)
    looks, loud = generator.normal(size=(KINDS, DIM)), 5.0 * (np.arange(DIM) < 4)
    rows = []
    for number in range(5 * KINDS):
        noise = 0.3 * generator.normal(size=(1 + number % 4, DIM))
        regions = looks[number % KINDS] + noise + loud * generator.normal(size=DIM)
        split = "train" if number >= KINDS else "test"
        rows.append((split, QUESTIONS[number % 7 % 2], f"kind {number % KINDS}", regions))
    return written(tmp_path_factory.mktemp("rare"), rows)


@pytest.fixture(scope="module")
def train(tmp_path_factory, text_model):
    def run(data, out=None, **flags):
        flags = {"epochs": 3, "device": "cpu", "text_encoder": text_model, **SIZES, **flags}
        return vqa.train(data, out or tmp_path_factory.mktemp("run"), **flags)

    return run


@pytest.fixture(scope="module")
def trained(train, rare):
    return train(rare, seeds=2)


def test_they_teach_answers_that_have_few_examples(train, rare, device):
    hinted, plain = (train(rare, hints=hints, device=device.type) for hints in (None, False))
    assert hinted.summary["accuracy"] > 90 and plain.summary["accuracy"] < 30
    assert vqa.evaluate(hinted.folder).overall == hinted.summary["accuracy"]


def test_the_tables_are_the_means_over_all_fitted_questions(trained, rare):
    run, data = Run.load(trained.folder), PreparedSet.open(rare)
    hints, questions = members_of(run.model)[0].hints, data.splits["train"]
    photos = torch.stack(
        [torch.tensor(data.regions(q.image).features).float().mean(0) for q in questions]
    )
    texts = torch.cat([run.encoder(run.encoder.tokenize([q.text])).mean(1) for q in questions])
    given = torch.tensor([[a == q.answers[0] for q in questions] for a in run.manifest.answers])
    for space, vectors in (hints.detail, photos), (hints.outline, photos):
        assert_close(space.answers, F.normalize(given.float() @ space(vectors)), atol=1e-4, rtol=0)
    assert_close(hints.question.mean, texts.mean(0), atol=2e-2, rtol=0)
    assert_close(hints.log_frequency, torch.full((KINDS,), 4.5).log())


def test_a_question_can_name_its_answer(train, tmp_path):
    """The photo shows nothing, and the model itself is left untrained."""
    generator, rows = np.random.default_rng(0), []
    for number in range(600):
        answer = COLORS[generator.integers(len(COLORS))]
        text = " ".join(generator.permutation([answer, *QUESTIONS[0].split()]))
        rows.append(
            ("train" if number % 4 else "test", text, answer, generator.normal(size=(1, DIM)))
        )
    torch.manual_seed(0)
    encoder = write_bert(tmp_path / "text", sorted({*COLORS, *QUESTIONS[0].split()}), layers=1)
    bert = AutoModel.from_pretrained(encoder)  # Untrained, its states tell places more than words.
    bert.embeddings.word_embeddings.weight.data *= 10
    bert.save_pretrained(encoder)
    data = PreparedSet.open(written(tmp_path / "set", rows))
    run = Run.load(train(data.folder, lr=1e-6, text_encoder=encoder).folder)
    examples = Examples(
        data.splits["test"], run.manifest.answers, data, run.encoder, run.manifest.model
    )
    [batch] = examples.batches([torch.arange(150)])
    logits = run.model(batch).logits
    named = run.model.hints.evidence(
        logits, batch.tokens, batch.token_mask, run.model.photos(batch)
    )[6]
    for scores in logits, named:
        assert (scores.argmax(1) == batch.classes[:, 0]).float().mean() > 0.8


@given(st.integers(0, 1000), st.integers(2, 12), st.floats(1e-3, 1e3))
@settings(max_examples=25, deadline=None, derandomize=True)
def test_whitening_is_the_mahalanobis_metric_at_any_scale(seed, dim, scale):
    generator = np.random.default_rng(seed)
    vectors = generator.normal(size=(200, dim)) @ generator.normal(size=(dim, dim))
    vectors -= vectors.mean(0)
    covariance = np.cov(vectors.T, bias=True)
    inverse = np.linalg.inv(covariance + 0.05 * covariance.trace() / dim * np.eye(dim)) / dim
    whiten(torch.tensor(scale * vectors), (space := Space(), 0.5, dim))
    assert_close(
        scale**2 * space.basis @ space.basis.T, torch.tensor(inverse), atol=1e-3, rtol=1e-3
    )


@pytest.mark.parametrize("value", [0.0, 7.0])
def test_rounding_is_no_evidence_where_all_vectors_are_alike(value):
    whiten(vectors := torch.full((50, 16), value), (space := Space(), 0.5, 16))
    assert space(vectors * (1 + 1e-4)).norm(dim=1).max() < 0.02


def test_an_export_agrees_whatever_the_padding(trained, rare, tmp_path):
    import onnxruntime

    run, data = Run.load(trained.folder), PreparedSet.open(rare)
    vqa.export(trained.folder, out=tmp_path / "m.onnx")
    examples = Examples(
        data.splits["test"], run.manifest.answers, data, run.encoder, run.manifest.model
    )
    [batch] = examples.batches([torch.arange(9)])
    question = F.pad(batch.tokens * batch.token_mask.unsqueeze(-1), (0, 0, 0, 3)).float()
    assert present(question).sum() == batch.token_mask.sum()
    regions, mask = batch.regions[batch.image_of].float(), batch.region_mask[batch.image_of]
    inputs = {"question": question, "regions": regions.where(mask.unsqueeze(-1), 99), "mask": mask}
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    [logits] = session.run(None, {name: value.numpy() for name, value in inputs.items()})
    assert_close(torch.tensor(logits), run.model(batch).logits, atol=2e-3, rtol=0)


def test_without_heldout_questions_only_a_start_can_weigh_them(trained, train, rare):
    assert Run.load(train(rare, heldout=0).folder).model.hints is None
    again = train(rare, init=trained.folder)
    before = members_of(Run.load(trained.folder).model)[0].hints
    assert again.summary["heldout_loss"] is None and again.summary["accuracy"] > 90
    assert torch.equal(Run.load(again.folder).model.hints.weights, before.weights)


def test_a_resumed_run_has_the_same_hints(trained, train, rare, tmp_path, monkeypatch):
    """The signal comes in the final model's training, which takes the stored weights."""
    signal_at(monkeypatch, 50)  # The model before it takes fewer steps.
    with pytest.raises(Interrupted):
        train(rare, out=tmp_path)
    monkeypatch.undo()
    resumed = Run.load(train(rare, out=tmp_path, resume=True).folder).model
    whole = members_of(Run.load(trained.folder).model)[0]
    assert_close(resumed.hints.state_dict(), whole.hints.state_dict(), atol=0, rtol=0)
