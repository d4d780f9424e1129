"""The choice of a region extractor."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from vqa.errors import UserError, require_positive
from vqa.options import Device

if TYPE_CHECKING:
    from vqa.regions.base import Extractor

FASTER_RCNN = "faster-rcnn"
Detector = Literal[
    "resnet50_fpn", "resnet50_fpn_v2", "mobilenet_v3_large_fpn", "mobilenet_v3_large_320_fpn"
]


@dataclass(frozen=True, kw_only=True)
class RegionSettings:
    regions: str = FASTER_RCNN
    """faster-rcnn, or a Hugging Face vision model (a name or a folder) to lay a grid over."""
    detector: Detector | None = None
    """The torchvision Faster R-CNN architecture. Default: resnet50_fpn."""
    weights: Path | None = None
    """A state dict for the detector. Default: torchvision's COCO weights."""
    boxes: int | None = None
    """Keep exactly this many detected boxes. Default: 10 to 100, by confidence."""
    grid: int | None = None
    """Cells on each side of the grid. Default: 6, or the model's own if that is coarser."""
    image_size: int | None = None
    """Pixels that the model sees: a detector's shorter side, or both sides for a grid."""
    batch_size: int = 16
    """Photos in memory at once."""
    device: Device = "auto"
    """Where the model runs; auto takes CUDA if there is one."""

    def __post_init__(self) -> None:
        require_positive(
            boxes=self.boxes, grid=self.grid, image_size=self.image_size, batch_size=self.batch_size
        )
        foreign = ("grid",) if self.regions == FASTER_RCNN else ("detector", "weights", "boxes")
        for name in foreign:
            if getattr(self, name) is not None:
                raise UserError(f"--{name} does not apply to --regions {self.regions}.")

    def build(self) -> Extractor:
        from vqa.device import choose_device

        device = choose_device(self.device)
        if self.regions == FASTER_RCNN:
            from vqa.regions.faster_rcnn import FasterRCNNExtractor

            detector = self.detector or "resnet50_fpn"
            return FasterRCNNExtractor(detector, self.weights, self.boxes, self.image_size, device)
        from vqa.regions.grid import GridExtractor

        return GridExtractor(self.regions, self.grid or 6, self.image_size, device)
