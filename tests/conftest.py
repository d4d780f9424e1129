"""Tiny local models and a drawn data set, so that no test needs a download."""

import csv
import itertools
import multiprocessing
import os
import signal
import sys
import threading
import time
from contextlib import contextmanager

import official_site
import pytest
import torch
from hypothesis import settings
from PIL import Image, ImageDraw

from vqa.cli import main
from vqa.data.prepared import PreparedSet, write_prepared
from vqa.pages.demo import Demo
from vqa.pages.server import listen
from vqa.training.loop import Trial

settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")

COLORS = ("red", "green", "blue", "yellow")
QUESTIONS = ("what color is the square", "what color is the background")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """Token states go to a temporary folder, in this process and in those that it starts."""
    folder = str(tmp_path_factory.mktemp("assets"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_ASSETS_CACHE", folder)
        patch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", folder)
        yield


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs CUDA")
    return torch.device(request.param)


@pytest.fixture
def cli(capsys):
    """Runs `vqa ...` in this process; returns the status, standard output and standard error."""

    def run(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run


def write_bert(folder, words, layers=2, **options):
    from transformers import BertConfig, BertModel, BertTokenizer

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]
    BertTokenizer(vocab={word: n for n, word in enumerate(words)}, **options).save_pretrained(
        folder
    )
    sizes = {"hidden_size": 16, "num_hidden_layers": layers, "num_attention_heads": 2}
    BertModel(BertConfig(vocab_size=len(words), **sizes)).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="session")
def text_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text-model")
    torch.manual_seed(0)
    write_bert(folder, sorted({*" ".join(QUESTIONS).split()}), layers=1)
    return folder


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    from transformers import ViTConfig, ViTImageProcessor, ViTModel

    folder = tmp_path_factory.mktemp("vision-model")
    torch.manual_seed(0)
    sizes = {"hidden_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = ViTConfig(image_size=32, patch_size=8, intermediate_size=32, **sizes)
    ViTModel(config, add_pooling_layer=False).save_pretrained(folder)
    ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def siglip_model(tmp_path_factory):
    from transformers import BertTokenizer, SiglipConfig, SiglipImageProcessor, SiglipModel

    folder = tmp_path_factory.mktemp("siglip")
    torch.manual_seed(0)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *COLORS, "black", "white", "purple"]
    BertTokenizer(vocab={word: n for n, word in enumerate(words)}).save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    sizes["num_hidden_layers"] = 1
    text = {**sizes, "vocab_size": len(words), "max_position_embeddings": 12}
    vision = {**sizes, "image_size": 56, "patch_size": 4}
    SiglipModel(SiglipConfig(text_config=text, vision_config=vision)).save_pretrained(folder)
    SiglipImageProcessor(size={"height": 56, "width": 56}).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def aligned_set(tmp_path_factory, table, siglip_model):
    out = tmp_path_factory.mktemp("sets") / "aligned"
    flags = ["--regions", str(siglip_model)]
    assert main(["prepare", str(table), "--out", str(out), *flags]) == 0
    return out


@pytest.fixture(scope="session")
def table(tmp_path_factory):
    """Coloured squares on black or white. Only the photo can give the answers."""
    folder = tmp_path_factory.mktemp("squares")
    rows = [("image", "question", "answer", "split")]
    scenes = itertools.product(COLORS, ("black", "white"), (0, 8, 16), (0, 8, 16))
    for number, (color, background, x, y) in enumerate(scenes):
        photo = Image.new("RGB", (32, 32), background)
        ImageDraw.Draw(photo).rectangle((x, y, x + 15, y + 15), fill=color)
        photo.save(folder / f"{number}.png")
        split = "test" if number % 5 == 0 else "train"
        for question, answer in zip(QUESTIONS, (color, background), strict=True):
            rows.append((f"{number}.png", question, answer, split))
    with (folder / "questions.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return folder / "questions.csv"


@pytest.fixture(scope="session")
def prepared(tmp_path_factory, table, vision_model):
    out = tmp_path_factory.mktemp("sets") / "squares"
    assert main(["prepare", str(table), "--out", str(out), "--regions", str(vision_model)]) == 0
    return out


@pytest.fixture(scope="session")
def train_command(prepared, text_model):
    sizes = ["--blocks", "24", "--attention-blocks", "4", "--hidden-dim", "32"]
    sizes += ["--cell-blocks", "6", "--embedding-dim", "16"]
    sizes += ["--no-hints"]  # They alone would solve these questions, and hide a broken model.
    return ["train", "--data", str(prepared), "--text-encoder", str(text_model), *sizes]


@pytest.fixture(scope="session")
def run_folder(tmp_path_factory, train_command):
    out = tmp_path_factory.mktemp("runs") / "run"
    arguments = ["--out", str(out), "--reg", "0.03", "3", "--batch-size", "32", "--epochs", "60"]
    assert main([*train_command, *arguments]) == 0
    return out


@pytest.fixture
def site(monkeypatch):
    yield from official_site.serve(monkeypatch)


def _child(arguments, patches):
    for name, value in patches.items():
        pytest.MonkeyPatch().setattr(name, value)
    torch.set_num_threads(1)
    sys.exit(main(arguments))


@pytest.fixture(scope="session")
def spawn():
    """Starts `vqa ...` in a process of its own, forked from one that has done the slow imports."""
    context = multiprocessing.get_context("forkserver")
    heavy = ["vqa.training.job", "vqa.pages.report", "vqa.regions.grid", "torch._dynamo"]
    models = [f"transformers.models.{name}.modeling_{name}" for name in ("auto", "bert", "vit")]
    context.set_forkserver_preload([*heavy, *models, "transformers.models.auto.tokenization_auto"])

    def start(*arguments, patches=None):
        process = context.Process(target=_child, args=(list(map(str, arguments)), patches or {}))
        process.start()
        return process

    return start


@contextmanager
def running_demo(answerer):
    """The address of a demo in this process."""
    with listen(0) as server:
        Demo(answerer).mount(server)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server.url
        finally:
            server.shutdown()


def wait_for(condition, process):
    """Until the condition holds or the process has ended."""
    deadline = time.monotonic() + 120
    while process.is_alive() and not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def signal_at(monkeypatch, step, number=signal.SIGTERM):
    train_epoch = Trial.train_epoch

    def signalling(trial):
        for _ in train_epoch(trial):
            if trial.pruner.steps == step:
                os.kill(os.getpid(), number)
            yield

    monkeypatch.setattr(Trial, "train_epoch", signalling)


def rewritten(prepared, out, change=list, name=str):
    """The set with other questions, and with each image under `name(image)` as well."""
    data = PreparedSet.open(prepared)
    questions = list(change([q for part in data.splits.values() for q in part]))
    regions = {n(image): data.regions(image) for image in data.store.images for n in (str, name)}
    used = {question.image: regions[question.image] for question in questions}
    write_prepared(out, questions, used.items(), data.extractor, overwrite=True)
    return out


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


class Trap:
    """Unpickling it creates a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()
