import json
import shutil

import numpy as np
import pytest
import torch
from conftest import QUESTIONS, Trap
from torch.testing import assert_close

from vqa.data.prepared import PreparedSet
from vqa.model.batch import padded
from vqa.model.settings import ModelSettings
from vqa.model.text.choice import build_encoder
from vqa.runs.run import Run
from vqa.support.errors import UserError
from vqa.training.corpus import Corpus
from vqa.training.settings import TrainSettings

CPU = torch.device("cpu")
WORDS = ["<eos>", "UNK", "what", "odd\u2028word", "color", "is", "square", "background", "its"]


def encoder_of(folder, questions):
    return build_encoder(ModelSettings(text_encoder=str(folder)), questions)


def test_a_question_gets_its_own_states_whatever_its_company(text_model):
    from transformers import AutoModel, AutoTokenizer

    texts = ["what color is the square " * 9, "what", "the background", "is"]
    model, tokenizer = (kind.from_pretrained(text_model) for kind in (AutoModel, AutoTokenizer))
    states = [model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0] for text in texts]
    encoder = encoder_of(text_model, [])
    assert_close(encoder(encoder.tokenize(texts)), padded(states)[0], atol=2e-3, rtol=0)
    with pytest.raises(UserError, match="302 tokens"):
        encoder.check(["what " * 300])


def python2_table(path, rows):
    """An array of arrays as Python 2 pickled it: byte strings are str, and NumPy has no _core."""

    def array(shape, code, data):
        dims = b"".join(b"K" + bytes([size]) for size in shape)
        kind = b"cnumpy\ndtype\nU\x02" + code + b"K\x00K\x01\x87R(K\x03U\x01<NNNJ\xff\xff\xff\xffJ"
        start = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R"
        return (
            start + b"(K\x01(" + dims + b"t" + kind + b"\xff\xff\xff\xffK\x00tb\x89" + data + b"tb"
        )

    items = (array(r.shape, b"f4", b"U" + bytes([r.nbytes]) + r.tobytes()) for r in rows)
    with path.open("wb") as file:
        header = {"descr": "|O", "fortran_order": False, "shape": (len(rows),)}
        np.lib.format.write_array_header_1_0(file, header)
        file.write(b"\x80\x02" + array((len(rows),), b"O8", b"](" + b"".join(items) + b"e") + b".")


@pytest.fixture
def skip_thought(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.cached_assets_path", lambda *_: tmp_path)
    random, folder = np.random.default_rng(0), tmp_path / "skip"
    folder.mkdir()
    table = random.normal(size=(len(WORDS), 5)).astype("<f4")
    shapes = {"W": (5, 14), "U": (7, 14), "b": (14,), "Wx": (5, 7), "Ux": (7, 7), "bx": (7,)}
    weights = {name: random.normal(size=shape).astype("f4") for name, shape in shapes.items()}
    (folder / "dictionary.txt").write_bytes("".join(f"{word}\n" for word in WORDS).encode())
    python2_table(folder / "utable.npy", [r[None] if n % 2 else r for n, r in enumerate(table)])
    np.savez(folder / "uni_skip.npz", **{f"encoder_{k}": v for k, v in weights.items()})
    return folder, table, weights


def test_skip_thought_equals_its_equations(skip_thought, capsys):
    folder, table, p = skip_thought

    def direct(words):
        h = np.zeros(7)
        for x in table[[WORDS.index(word) for word in words.split()]]:
            r, u = np.split(1 / (1 + np.exp(-(x @ p["W"] + p["b"] + h @ p["U"]))), 2)
            h = u * h + (1 - u) * np.tanh(x @ p["Wx"] + p["bx"] + r * (h @ p["Ux"]))
        return h

    cases = {"Is?": "is", "What color/square is-it's zebra?": "what color square is its UNK"}
    for _ in range(2):
        encoder = encoder_of(folder, list(cases))
        found = encoder(encoder.tokenize(list(cases)))[:, 0].numpy()
        np.testing.assert_allclose(found, [direct(words) for words in cases.values()], atol=1e-5)
    assert capsys.readouterr().err.count("Converting") == 1


def test_a_skip_thought_table_cannot_run_code(skip_thought, tmp_path):
    folder, *_ = skip_thought
    np.save(folder / "utable.npy", np.array([Trap(tmp_path / "ran")], dtype=object))
    with pytest.raises(UserError, match="plain data"):
        encoder_of(folder, ["what"])
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("source", ["files", "scratch"])
def test_the_paper_preset_prunes_and_its_run_stands_alone(
    cli, train_command, skip_thought, tmp_path, source, device
):
    command = [*train_command[:3], *train_command[5:], "--preset", "paper", "--device", device.type]
    command += ["--out", tmp_path / "run"]
    assert "--text-encoder FOLDER" in cli(*command)[2]
    encoder = skip_thought[0] if source == "files" else "gru"
    flags = ["--gru-size", 8, "--reg", 0.1, 0.2, "--epochs", 40, "--batch-size", 16, "--lr", 0.01]
    assert cli(*command, "--text-encoder", encoder, *flags, "--patience", 40)[0] == 0
    shutil.rmtree(skip_thought[0])
    summary = json.loads((tmp_path / "run" / "summary.json").read_text())
    assert summary["accuracy"] > 90 and summary["columns"] < 70
    [history] = json.loads((tmp_path / "run" / "history.json").read_text())
    assert len(history["rounds"]) > 20 and set(history["rounds"]) <= {0.1, 0.2}
    assert (
        json.loads(cli("evaluate", tmp_path / "run", "--json")[1])["overall"] == summary["accuracy"]
    )


@pytest.mark.parametrize("text_lr", [0, 0.01])
def test_what_was_trained_of_an_encoder_is_stored_with_the_run(
    cli, train_command, text_model, prepared, tmp_path, device, text_lr
):
    flags = ["--preset", "vqa2", "--reg", 0.01, "--text-lr", text_lr, "--device", device.type]
    assert cli(*train_command, *flags, "--epochs", 5, "--no-fit-heldout", "--out", tmp_path)[0] == 0
    run, original = Run.load(tmp_path), encoder_of(text_model, []).tunable()
    same = all(torch.equal(p, original[name]) for name, p in run.encoder.tunable().items())
    assert same == (text_lr == 0)
    tokens = run.encoder.tokenize(["what", *QUESTIONS])
    assert_close(run.encoder(tokens)[:1, :3], run.encoder(tokens[:1]), atol=2e-3, rtol=0)
    data = PreparedSet.open(prepared)
    corpus = Corpus.build(data, TrainSettings(), run.manifest.model, CPU)
    run.model.temperature.fill_(1)
    loss = run.predict(data, corpus.heldout.questions).loss
    expected = json.loads((tmp_path / "summary.json").read_text())["heldout_loss"]
    assert loss == pytest.approx(expected, abs=1e-3)
