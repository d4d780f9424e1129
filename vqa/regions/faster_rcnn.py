"""Region features from torchvision's Faster R-CNN, selected as in bottom-up attention."""

import hashlib
import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from PIL.Image import Image
from torch import Tensor, nn
from torchvision import models, ops
from torchvision.models.detection.transform import resize_boxes
from torchvision.transforms.functional import to_tensor

from vqa.errors import UserError
from vqa.pretrained import fingerprint
from vqa.regions.base import ExtractorId, Regions
from vqa.regions.settings import FASTER_RCNN

NMS_IOU = 0.3
MIN_CONFIDENCE = 0.2
MIN_BOXES, MAX_BOXES = 10, 100
CLASS_BIAS = "roi_heads.box_predictor.cls_score.bias"
# The start of the SHA-256 of the COCO file for resnet50_fpn, which torchvision runs with eps = 0.
ZERO_EPS_FILE = "258fb6c6"


class FasterRCNNExtractor:
    def __init__(
        self,
        detector: str,
        weights: Path | None,
        boxes: int | None,
        image_size: int | None,
        device: torch.device,
    ) -> None:
        name = f"fasterrcnn_{detector}"
        sizes = (
            {"min_size": image_size, "max_size": round(image_size * 5 / 3)} if image_size else {}
        )
        model = _from_file(name, weights, sizes) if weights else _pretrained(name, sizes)
        self._model, self._device, self._boxes = model.eval().to(device), device, boxes
        options: dict[str, int | str] = {
            "detector": detector,
            "image_size": model.transform.min_size[-1],
            "boxes": boxes or f"{MIN_BOXES}-{MAX_BOXES}",
        }
        self.identity = ExtractorId(FASTER_RCNN, fingerprint(model.state_dict()), options)

    def __call__(self, photos: Sequence[Image]) -> list[Regions]:
        # One by one: a batch is padded to a common size, which changes each photo's features.
        return [self._regions(photo) for photo in photos]

    def _regions(self, photo: Image) -> Regions:
        features, boxes, scores = self.candidates(photo)
        rows, classes = select_boxes(boxes, scores, self._boxes)
        return Regions(features[rows].cpu().numpy(), boxes[rows, classes].cpu().numpy(), photo.size)

    @torch.inference_mode()
    def candidates(self, photo: Image) -> tuple[Tensor, Tensor, Tensor]:
        """Each proposal's features (P, dim), boxes (P, classes, 4) and scores (P, classes).

        The detector's own forward pass forgets which proposal a detection came from, so this
        runs its stages. The background class is left out.
        """
        model, heads = self._model, self._model.roi_heads
        images, _ = model.transform([to_tensor(photo).to(self._device)])
        height, width = size = images.image_sizes[0]
        maps = model.backbone(images.tensors)
        proposals, _ = model.rpn(images, maps)
        if not len(proposals[0]):  # The MobileNet models drop unlikely proposals, at times all.
            proposals = [images.tensors.new_tensor([[0, 0, width, height]])]
        features = heads.box_head(heads.box_roi_pool(maps, proposals, [size]))
        logits, offsets = heads.box_predictor(features)
        boxes = ops.clip_boxes_to_image(heads.box_coder.decode(offsets, proposals), size)
        boxes = resize_boxes(boxes.flatten(0, 1), size, photo.size[::-1]).view_as(boxes)
        return features, boxes[:, 1:], logits.softmax(-1)[:, 1:]


def select_boxes(boxes: Tensor, scores: Tensor, count: int | None) -> tuple[Tensor, Tensor]:
    """The proposals to keep, most confident first, and the class of each.

    A proposal's confidence is its best score among the classes in which it survives NMS.
    """
    surviving = torch.zeros_like(scores)
    for label in range(scores.shape[1]):
        kept = ops.nms(boxes[:, label], scores[:, label], NMS_IOU)
        surviving[kept, label] = scores[kept, label]
    confidence, classes = surviving.max(dim=1)
    count = count or int((confidence >= MIN_CONFIDENCE).sum().clamp(MIN_BOXES, MAX_BOXES))
    rows = confidence.argsort(descending=True, stable=True)[:count]
    return rows, classes[rows]


def _pretrained(name: str, sizes: dict[str, int]) -> Any:
    try:
        return models.get_model(name, weights="DEFAULT", **sizes)
    except (OSError, RuntimeError) as error:
        url = models.get_model_weights(name).DEFAULT.url
        raise UserError(
            f"Cannot get the detector's weights from {url} ({error}). Pass a copy with --weights, "
            "or use a grid, such as --regions facebook/dinov2-small."
        ) from error


def _from_file(name: str, path: Path, sizes: dict[str, int]) -> Any:
    state = _read_state(path)
    classes = len(state[CLASS_BIAS])
    model = models.get_model(
        name, weights=None, weights_backbone=None, num_classes=classes, **sizes
    )
    # Built without weights, the model has ordinary batch norms in place of frozen ones. In
    # evaluation they compute the same, given the same eps.
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        raise UserError(
            f"{path} does not fit the architecture {name}. Name the right one with --detector."
        ) from error
    with path.open("rb") as file:
        if hashlib.file_digest(file, "sha256").hexdigest().startswith(ZERO_EPS_FILE):
            for module in model.modules():
                if isinstance(module, nn.BatchNorm2d):
                    module.eps = torch.finfo(torch.float32).tiny  # BatchNorm2d refuses 0.
    return model


def _read_state(path: Path) -> dict[str, Tensor]:
    problem = f"--weights {path} is not a torchvision Faster R-CNN state dict"
    try:
        if path.suffix == ".safetensors":
            state = safetensors.torch.load_file(path)
        else:
            state = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.PickleError, RuntimeError, EOFError, LookupError, safetensors.SafetensorError):
        raise UserError(f"{problem} of plain tensors. Save model.state_dict().") from None
    if not isinstance(state, dict) or CLASS_BIAS not in state:
        raise UserError(f"{problem}: it has no {CLASS_BIAS}. Save model.state_dict().")
    return state
