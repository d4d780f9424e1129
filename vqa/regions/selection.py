"""Which of a detector's boxes become regions."""

import torch
from torch import Tensor
from torchvision import ops

MIN_CONFIDENCE = 0.2
MIN_BOXES, MAX_BOXES = 10, 100
ADAPTIVE = f"{MIN_BOXES}-{MAX_BOXES}"
CLASS_IOU = 0.3
ANY_CLASS_IOU = 0.5
SOFT_SIGMA = 0.5
FIRST_PAIRS = 4096


def most_confident(confidence: Tensor, count: int | None) -> Tensor:
    """The rows of the best `count` boxes, or else of the confident ones, within limits."""
    count = count or int((confidence >= MIN_CONFIDENCE).sum().clamp(MIN_BOXES, MAX_BOXES))
    return confidence.argsort(descending=True, stable=True)[:count]


def select_boxes(boxes: Tensor, scores: Tensor, count: int | None) -> tuple[Tensor, Tensor]:
    """The proposals to keep as in bottom-up attention, and the class of each.

    A proposal's confidence is its best score among the classes in which it survives NMS.
    """
    boxes, values = boxes.flatten(0, 1), scores.flatten()
    pairs, taken = values.argsort(descending=True, stable=True), FIRST_PAIRS
    # Only a better box can suppress one, so the best pairs of proposal and class mostly suffice.
    while True:
        best, surviving = pairs[:taken], torch.zeros_like(values)
        kept = best[ops.batched_nms(boxes[best], values[best], best % scores.shape[1], CLASS_IOU)]
        surviving[kept] = values[kept]
        confidence, classes = surviving.view_as(scores).max(dim=1)
        if taken >= len(pairs) or confidence.count_nonzero() >= (count or MAX_BOXES):
            rows = most_confident(confidence, count)
            return rows, classes[rows]
        taken *= 4


def thin(boxes: Tensor, scores: Tensor, soft: bool, count: int | None) -> Tensor:
    """The rows that remain after NMS or Gaussian soft-NMS (Bodla et al., 2017), in any class."""
    if not soft:
        kept = ops.nms(boxes, scores, ANY_CLASS_IOU)
        return kept[most_confident(scores[kept], count)]
    waiting, final = scores.clone(), torch.zeros_like(scores)
    for _ in range(min(len(scores), count or MAX_BOXES)):
        best = int(waiting.argmax())
        final[best], waiting[best] = waiting[best], -torch.inf
        waiting *= torch.exp(-(ops.box_iou(boxes[best, None], boxes)[0] ** 2) / SOFT_SIGMA)
    return most_confident(final, count)
