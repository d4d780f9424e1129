"""The answer model's stages and losses, and the defaults that follow from the size of a set."""

import json
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from fusion import BTDFusion, to_dense
from vqa import Answerer
from vqa.fusions import builtin_fusion
from vqa.model import answer, parts, stages
from vqa.model.answer import AnswerModel
from vqa.model.batch import Batch, padded
from vqa.model.settings import ModelSettings
from vqa.support.errors import UserError
from vqa.training.recipe import completed, heldout_share
from vqa.training.settings import TrainSettings

SMALL = ModelSettings(
    attention_pooling=True,
    hidden_dim=6,
    embedding_dim=8,
    blocks=4,
    cell_blocks=3,
    attention_blocks=2,
)


def model_of(fusion=builtin_fusion, **settings):
    return AnswerModel(5, 9, 7, replace(SMALL, **settings), fusion).eval()


def alone(tokens, regions, boxes=None):
    masks = (torch.ones(1, len(rows), dtype=torch.bool) for rows in (tokens, regions))
    return Batch(tokens[None], next(masks), regions[None], next(masks), boxes and boxes[0][None])


def test_the_model_equals_its_equations():
    model, tokens, regions = (
        model_of().double(),
        torch.randn(4, 5).double(),
        torch.randn(3, 9).double(),
    )
    for buffer in (model.text.mean, model.text.std, model.embedding.mean, model.prior):
        buffer.uniform_(0.5, 1.5)

    def norm(x):
        return (x - x.mean(-1, keepdim=True)) / (
            x.var(-1, keepdim=True, correction=0) + 1e-5
        ).sqrt()

    def bilinear(layer, x, y):
        x, y = (F.pad(value, (0, 1), value=1) for value in (x, y))
        return torch.einsum("i,nj,ijk->nk", x, y, to_dense(layer, affine=True))

    means = (model.text.scorer(tokens).softmax(0).T @ tokens).flatten()
    q = norm(F.gelu(model.text.projection((means - model.text.mean) / model.text.std)))
    r = model.embedding.features(norm(regions - model.embedding.mean))
    r = norm(r + bilinear(model.cells[0].fusion, q, norm(r)))
    scores = bilinear(model.pooling.attention, q, r) + model.pooling.direct(r)
    weights = torch.cat([scores[:, :2].softmax(0), 0.5 * (scores[:, 2:] - 1).sigmoid()], 1)
    logits, attention = model(alone(tokens, regions))
    assert_close(logits[0], model.classifier(q, (weights.T @ r).flatten()) + model.prior)
    assert_close(attention[0], weights[:, :2].T)


@given(
    st.lists(st.tuples(st.integers(1, 9), st.integers(0, 3)), min_size=1, max_size=7),
    st.lists(st.integers(1, 9), min_size=4, max_size=4),
    st.sampled_from([0, 4, 1000]),
)
def test_padding_grouping_and_shared_images_change_no_answer(questions, counts, overhead):
    model = model_of(cells=("self-attention", "bilinear"), box_geometry=True)
    tokens = [torch.randn(length, 5) for length, _ in questions]
    regions, boxes = ([torch.rand(count, dim) for count in counts] for dim in (9, 4))
    image_of = torch.tensor([image for _, image in questions])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(answer, "REGION_OVERHEAD", overhead)
        patch.setattr(stages, "TOKEN_OVERHEAD", overhead)
        together = model(Batch(*padded(tokens), *padded(regions), padded(boxes)[0], image_of))
    for row, image in enumerate(image_of):
        logits, attention = model(alone(tokens[row], regions[image], [boxes[image]]))
        assert_close(together.logits[row], logits[0], atol=1e-4, rtol=1e-4)
        assert_close(together.attention[row], F.pad(attention[0], (0, max(counts) - counts[image])))


def test_the_glimpses_stay_apart_when_the_attention_layer_has_one_block():
    batch = alone(torch.randn(4, 5), torch.randn(12, 9))

    def rank(**settings):
        scores = model_of(attention_blocks=1, **settings)(batch).attention[0].log()
        return torch.linalg.matrix_rank(scores - scores.mean(1, keepdim=True), rtol=1e-3)

    assert (rank(), rank(cells=("none",))) == (2, 1)


def test_only_the_sums_tell_one_region_from_two_of_it():
    tokens, region = torch.randn(4, 5), torch.randn(1, 9)
    for sums in (0, 2):
        model = model_of(sums=sums)
        one, two = (model(alone(tokens, region.repeat(n, 1))).logits for n in (1, 2))
        assert torch.allclose(one, two, atol=1e-4) == (sums == 0)


def test_every_block_term_layer_counts_as_fusion():
    model = model_of(cells=("bilinear", "self-attention", "bilinear"))
    layers = [module for module in model.modules() if isinstance(module, BTDFusion)]
    assert list(model.ranks) == ["cells.0", "cells.2", "attention", "classifier"]
    assert model.fusion_params == sum(p.numel() for layer in layers for p in layer.parameters())


def test_a_layer_declares_that_a_graph_may_replay_it():
    class Own(BTDFusion):
        pass

    class Declared(nn.Bilinear):
        graph_safe = True

    assert model_of().graph_safe and model_of(fusion=lambda _, i, o, s: Declared(*i, o)).graph_safe
    assert not model_of(fusion=lambda _, inputs, outputs, s: Own(inputs, outputs)).graph_safe


@pytest.mark.parametrize("name", ["cross-entropy", "sigmoid"])
def test_a_loss_equals_that_of_torch_and_its_prior_is_the_best_constant(name):
    loss, logits = parts.find("losses", name)(), torch.randn(3, 4)
    classes = torch.tensor([[0, 2], [3, 0], [1, 2]])
    scores = torch.tensor([[1.0, 0.3], [0.6, 0.0], [0.9, 0.9]])
    dense = torch.zeros(3, 4).scatter_add(1, classes, scores)
    shares = dense / dense.sum(1, keepdim=True)
    if name == "sigmoid":
        expected = F.binary_cross_entropy_with_logits(logits, dense, reduction="sum")
        reported = F.cross_entropy(logits.sigmoid().log(), shares, reduction="sum")
    else:
        expected = reported = F.cross_entropy(logits, shares, reduction="sum")
    assert_close(loss.summed(logits, classes, scores), expected)
    assert_close(loss.reported(logits, classes, scores), reported)
    prior = loss.prior(classes, scores, 4).requires_grad_()
    loss.summed(prior.expand(3, 4), classes, scores).backward()
    assert prior.grad.abs().max() < 1e-5


@pytest.mark.parametrize(
    "flags",
    [
        ["--loss", "sigmoid", "--mean-pooling"],
        ["--cells", "self-attention", "bilinear", "--box-geometry"],
    ],
)
def test_other_configurations_train_answer_and_export(cli, train_command, table, tmp_path, flags):
    import onnxruntime

    run, file = tmp_path / "run", tmp_path / "model.onnx"
    assert cli(*train_command, *flags, "--epochs", 25, "--batch-size", 16, "--out", run)[0] == 0
    assert json.loads((run / "summary.json").read_text())["accuracy"] > 90
    answerer = Answerer(run, "cpu")
    found, encoder = (
        answerer.ask(table.parent / "0.png", "what color is the square"),
        answerer.run.encoder,
    )
    assert found.answer == "red" and cli("export", run, "--out", file)[0] == 0
    inputs = {
        "question": encoder(encoder.tokenize([found.question])).numpy(),
        "regions": found.regions.features[None],
        "mask": torch.ones(1, 16, dtype=torch.bool).numpy(),
    } | ({"boxes": found.regions.boxes[None] / 32} if "--box-geometry" in flags else {})
    [logits] = onnxruntime.InferenceSession(file).run(None, inputs)
    likeliest = answerer.run.model.loss.log_probabilities(torch.tensor(logits)).exp().max()
    assert float(likeliest) == pytest.approx(found.top[0][1], abs=1e-3)


@pytest.mark.parametrize(
    "settings", [lambda: ModelSettings(fusion="BTD"), lambda: TrainSettings(select="Loss")]
)
def test_python_callers_get_the_checks_of_the_command_line(settings):
    with pytest.raises(UserError, match="must be one of"):
        settings()


@given(st.integers(2, 10**7), st.integers(1, 10**6))
def test_more_questions_get_larger_batches_and_less_dropout(questions, more):
    (few, few_model), (many, many_model) = (
        completed(TrainSettings(), ModelSettings(), n, 0) for n in (questions, questions + more)
    )
    assert few.batch_size <= many.batch_size
    assert heldout_share(questions) >= heldout_share(questions + more) > 0
    assert few_model.dropout >= many_model.dropout
    assert few.epochs * -(-questions // few.batch_size) >= 100


def test_flags_override_the_defaults_of_a_size():
    settings = TrainSettings(epochs=2, batch_size=7, fit_heldout=True, hints=True)
    given = settings, ModelSettings(dropout=0.0)
    assert completed(*given, 444_000, 1) == given
