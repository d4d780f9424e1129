"""Other ways of carrying out the same training: several processes, parts, compiled, streamed."""

import json
import os
import socket
import subprocess
import sys
from functools import partial

import pytest
import safetensors.torch
import torch
from torch.testing import assert_close

from fusion import BTDFusion, RankPruner

# 104 questions in batches of 103: the last batch leaves one process without a question.
FLAGS = ["--dropout", 0, "--reg", 0.1, "--epochs", 30, "--batch-size", 103, "--lr", 0.01]


@pytest.fixture(scope="module", autouse=True)
def _double_precision(train_command):
    """Training amplifies rounding. In float64 that stays far below the effect of any mistake."""
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture(scope="module")
def command(train_command):
    hinted = [flag for flag in train_command if flag != "--no-hints"]
    return [*hinted, *map(str, FLAGS), "--device", "cpu", "--precision", "float32"]


@pytest.fixture(scope="module")
def plain(command, tmp_path_factory):
    from vqa.cli import main

    out = tmp_path_factory.mktemp("plain")
    assert main([*command, "--out", str(out)]) == 0
    return out


def assert_same_result(folder, plain):
    ours, theirs = (json.loads((f / "summary.json").read_text()) for f in (folder, plain))
    assert ours["ranks"] == theirs["ranks"]
    assert ours["fusion_params"] < 0.7 * ours["fusion_params_start"]
    for name in ("heldout_loss", "heldout_accuracy", "loss"):
        assert ours[name] == pytest.approx(theirs[name], abs=1e-5)
    ours, theirs = (safetensors.torch.load_file(f / "model.safetensors") for f in (folder, plain))
    for name in ("classifier.a", "classifier.b", "classifier.c", "text.projection.weight"):
        assert (ours[name] - theirs[name]).norm() < 1e-4 * theirs[name].norm()


def test_two_processes_give_the_result_of_one(command, plain, tmp_path):
    script = tmp_path / "rank.py"
    script.write_text(
        "import os, sys, torch\n"
        "from vqa.cli import main\n"
        "from vqa.training.loop import Trial\n"
        "torch.set_default_dtype(torch.float64)\n"
        "end_epoch = Trial.end_epoch\n"
        "def spy(trial):\n"
        "    torch.save(trial.model.state_dict(), os.environ['RANK'])\n"
        "    return end_epoch(trial)\n"
        "Trial.end_epoch = spy\n"
        "sys.exit(main(sys.argv[1:]))\n"
    )
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    done = subprocess.run(
        [*launch, *loopback, script, *command, "--out", "run"],
        cwd=tmp_path,
        env={**os.environ, "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("run folder") == done.stderr.count("in 2 processes") == 1
    assert_close(torch.load(tmp_path / "0"), torch.load(tmp_path / "1"), atol=0, rtol=0)
    assert_same_result(tmp_path / "run", plain)


def test_all_ranks_compact_to_the_first_ones_mask():
    layers, sent = [BTDFusion((5, 4), 3, blocks=3, rank=2) for _ in range(2)], []
    layers[0].live[:3] = False
    layers[1].live[5] = False
    exchanges = (lambda tensor: sent.append(tensor.clone()), lambda t: t.copy_(sent.pop(0)))
    for layer, exchange in zip(layers, exchanges, strict=True):
        optimizer = torch.optim.Adam(layer.parameters())
        assert RankPruner(layer, optimizer, total_steps=9, broadcast=exchange).compact()
    assert layers[1].ranks == [1, 2]
    assert_close(*(layer.state_dict() for layer in layers))


def test_accumulation_gives_the_same_result(cli, command, plain, tmp_path):
    assert cli(*command, "--accumulate", 3, "--out", tmp_path)[0] == 0
    assert_same_result(tmp_path, plain)


def test_a_streamed_store_gives_the_same_weights(cli, command, plain, tmp_path, monkeypatch):
    monkeypatch.setattr("vqa.data.bank.CPU_BUDGET_BYTES", 0)
    assert cli(*command, "--group", 1, "--out", tmp_path)[0] == 0
    assert len({(f / "model.safetensors").read_bytes() for f in (tmp_path, plain)}) == 1


def test_a_compiled_model_follows_pruning(cli, command, plain, tmp_path, monkeypatch):
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend, fullgraph=True))
    assert cli(*command, "--compile", "--out", tmp_path)[0] == 0
    assert len(graphs) > 2
    assert_same_result(tmp_path, plain)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_an_absent_device_is_an_error(cli, train_command, tmp_path):
    status, _, error = cli(*train_command, "--device", "cuda", "--out", tmp_path)
    assert status == 1 and "no CUDA device" in error
