"""Training of one model at one penalty strength."""

import copy
import math
import time
import warnings
from dataclasses import dataclass

import torch
from torch.optim.lr_scheduler import LambdaLR

from fusion import LayerCollapseWarning, RankPruner
from vqa.accuracy import score
from vqa.console import progress_bar, say
from vqa.device import autocast
from vqa.errors import UserError
from vqa.examples import Examples
from vqa.model import AnswerModel
from vqa.training.settings import TrainSettings

WARMUP_STEPS = 30
ATTENTION_SHARE = 0.3  # Of the classifier's penalty strength.


@dataclass(frozen=True)
class Epoch:
    """The state of a model at the end of an epoch."""

    epoch: int
    phase: str
    train_loss: float
    heldout_loss: float
    heldout_accuracy: float
    fusion_params: int
    ranks: dict[str, list[int]]
    seconds: float

    def __str__(self) -> str:
        layers = "".join(
            f"  {name} {len(ranks)} blocks, ranks {min(ranks)}-{max(ranks)}"
            for name, ranks in self.ranks.items()
        )
        return (
            f"{self.epoch:3} {self.phase:5}  loss {self.train_loss:.3f}  held-out "
            f"{self.heldout_loss:.3f} {self.heldout_accuracy:5.1f}%{layers}"
            f"  {self.fusion_params:,} parameters"
        )


def make_optimizer(
    model: AnswerModel, strength: float, settings: TrainSettings, total_steps: int
) -> tuple[torch.optim.Adam, LambdaLR, RankPruner]:
    """Adam, its learning rate (warm-up, flat to half way, then down to 0), and the pruner."""
    optimizer = torch.optim.Adam(model.parameters(), lr=settings.lr, fused=True)
    warmup = min(WARMUP_STEPS, total_steps / 10)
    scheduler = LambdaLR(
        optimizer, lambda step: min(1.0, (step + 1) / warmup, 2 * (1 - step / total_steps))
    )
    pruner = RankPruner(
        model,
        optimizer,
        strength,
        total_steps=total_steps,
        penalty=settings.penalty,
        layer_scales={model.attention: ATTENTION_SHARE},
    )
    return optimizer, scheduler, pruner


def fit(
    model: AnswerModel, train: Examples, heldout: Examples, reg: float, settings: TrainSettings
) -> tuple[Epoch, list[Epoch]]:
    """Ramp, prune, refit. Leave `model` at its best refit epoch; return that and all epochs."""
    rows = train.answerable
    steps_per_epoch = math.ceil(len(rows) / settings.batch_size)
    epochs = settings.epochs_for(len(rows))
    # Soft targets give smaller gradients, against which the same penalty would prune harder.
    strength = reg * train.agreement()
    optimizer, scheduler, pruner = make_optimizer(
        model, strength, settings, epochs * steps_per_epoch
    )
    order = torch.Generator().manual_seed(settings.seed)
    history: list[Epoch] = []
    best, best_state = None, {}
    started = time.perf_counter()
    for epoch in range(1, epochs + 1):
        model.train()
        total = torch.zeros((), device=train.device)
        batches = rows[torch.randperm(len(rows), generator=order)].split(settings.batch_size)
        with progress_bar() as bar, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", LayerCollapseWarning)
            for batch in bar.track(batches, description=f"epoch {epoch}/{epochs}"):
                with autocast(train.device, settings.precision):
                    logits = model(*train.inputs(batch))
                loss = train.summed_loss(logits, batch)
                optimizer.zero_grad()
                (loss / min(settings.batch_size, len(rows))).backward()
                optimizer.step()
                pruner.step()
                scheduler.step()
                total += loss.detach()
        for warning in caught:
            say(f"Warning: {warning.message}")
        heldout_loss, predictions = heldout.evaluate(model)
        if not math.isfinite(heldout_loss):
            raise UserError(f"The loss became {heldout_loss} in epoch {epoch}. Lower --lr.")
        record = Epoch(
            epoch=epoch,
            phase=pruner.schedule.phase(pruner.steps),
            train_loss=float(total) / len(rows),
            heldout_loss=heldout_loss,
            heldout_accuracy=score(predictions, heldout.questions).overall,
            fusion_params=model.fusion_params,
            ranks=model.ranks,
            seconds=time.perf_counter() - started,
        )
        history.append(record)
        say(str(record))
        if record.phase != "refit" and epoch < epochs:
            continue
        if best is None or record.heldout_loss < best.heldout_loss:
            best, best_state = record, copy.deepcopy(model.state_dict())
        elif epoch - best.epoch >= settings.patience:
            break
    assert best is not None  # The last epoch always counts.
    model.load_state_dict(best_state)
    return best, history
