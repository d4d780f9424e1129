"""One training step of the unpruned default model, beside BLOCK's code."""

import cyclopts
import torch
from torch.nn import functional as F

from benchmarks import peer
from benchmarks.timing import describe_machine, median_seconds
from vqa.device import autocast, choose_device
from vqa.model import AnswerModel
from vqa.options import Device, Precision
from vqa.training.loop import make_optimizer
from vqa.training.settings import ModelSettings, TrainSettings


def main(
    batch: tuple[int, ...] = (peer.BATCH,),
    device: Device = "auto",
    precision: Precision = "float32",
) -> None:
    """Time forward, backward and Adam at BLOCK's VQA v2 sizes.

    Our step includes dropout, the pruner and the conversion of half-precision regions.
    Neither includes a text encoder or reading from disk.

    Args:
        batch: Batch sizes.
        device: Where both models run.
        precision: The precision of both models.
    """
    print(describe_machine(choose_device(device)), precision)
    print("| Batch | BLOCK | btd-vqa | Speed-up |\n|---|---|---|---|")
    for size in batch:
        theirs, ours = measure(size, choose_device(device), precision).values()
        print(f"| {size} | {1000 * theirs:.0f} ms | {1000 * ours:.0f} ms | {theirs / ours:.1f} |")


def measure(batch: int, device: torch.device, precision: Precision) -> dict[str, float]:
    torch.manual_seed(0)
    with device:
        question = torch.randn(batch, peer.QUESTION_DIM)
        regions = torch.randn(batch, peer.REGIONS, peer.REGION_DIM)
        labels = torch.randint(peer.ANSWERS, (batch,))
        block = peer.BlockModel()
        model = AnswerModel(peer.QUESTION_DIM, peer.REGION_DIM, peer.ANSWERS, ModelSettings())
    stored = regions.half()
    block_optimizer = torch.optim.Adam(block.parameters(), lr=1e-4, fused=True)
    # So long a run that the pruner does all its work in each step, and removes nothing yet.
    optimizer, _, pruner = make_optimizer(model, 1e-3, TrainSettings(), total_steps=10**6)

    def step(model: torch.nn.Module, optimizer: torch.optim.Adam, regions: torch.Tensor) -> None:
        with autocast(device, precision):
            loss = F.cross_entropy(model(question, regions), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return median_seconds(
        {
            "BLOCK": lambda: step(block, block_optimizer, regions),
            "btd-vqa": lambda: (step(model, optimizer, stored), pruner.step()),
        }
    )


if __name__ == "__main__":
    cyclopts.run(main)
