"""A grid of regions over a Hugging Face vision backbone."""

import inspect
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from vqa.errors import UserError
from vqa.pretrained import load_model, loading, portable_name
from vqa.regions.base import ExtractorId, Regions


class GridExtractor:
    """Averages the last feature map over grid cells. The photo is squashed, never cropped."""

    def __init__(self, name: str, grid: int, image_size: int | None, device: torch.device) -> None:
        from transformers import AutoImageProcessor

        with loading(name, "--regions"):
            processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
            model, weights = load_model(name)
        model = getattr(model, "vision_model", model)  # The image tower of CLIP and its kin.
        if any(hasattr(model.config, key) for key in ("num_queries", "num_detection_tokens")):
            raise UserError(
                f"--regions {name} is a detector, whose outputs do not form a grid. "
                "Name a backbone, such as facebook/dinov2-small."
            )
        self._model = model.to(device)
        self._device = device
        mean, std, native_size = _preprocessing(processor)
        self._size = image_size or native_size
        self._mean, self._std = (255 * torch.tensor(v, device=device) for v in (mean, std))
        self._arguments = {}
        accepted = inspect.signature(model.forward).parameters
        if self._size != native_size and "interpolate_pos_encoding" in accepted:
            self._arguments["interpolate_pos_encoding"] = True
        try:
            probe = self._feature_map([Image.new("RGB", (1, 1))])
        except (ValueError, RuntimeError, TypeError, AttributeError) as error:
            raise UserError(
                f"--regions {name} gives no feature map at --image-size {self._size}: {error}"
            ) from error
        self._grid = min(grid, probe.shape[-1])
        options: dict[str, int | str] = {"grid": self._grid, "image_size": self._size}
        self.identity = ExtractorId(portable_name(name), weights, options)

    def __call__(self, photos: Sequence[Image.Image]) -> list[Regions]:
        cells = F.adaptive_avg_pool2d(self._feature_map(photos), self._grid)
        features = cells.flatten(2).mT.cpu().numpy()  # (photos, cells, dim), row by row
        row, column = np.divmod(np.arange(self._grid**2), self._grid)
        boxes = np.stack([column, row, column + 1, row + 1], axis=1) / self._grid
        return [
            Regions(values, boxes * np.tile(photo.size, 2), photo.size)
            for values, photo in zip(features, photos, strict=True)
        ]

    @torch.inference_mode()
    def _feature_map(self, photos: Sequence[Image.Image]) -> Tensor:
        """(photos, dim, side, side)"""
        size = (self._size, self._size)
        pixels = np.stack([np.asarray(p.resize(size, Image.Resampling.BICUBIC)) for p in photos])
        batch = (torch.from_numpy(pixels).to(self._device) - self._mean) / self._std
        output = self._model(pixel_values=batch.permute(0, 3, 1, 2), **self._arguments)
        if hasattr(output, "ids_restore"):
            raise ValueError("a masked autoencoder hides and shuffles its patches")
        states: Tensor = output.last_hidden_state
        if states.ndim == 4:
            channels_last = states.shape[1] == states.shape[2] != states.shape[3]
            return states.permute(0, 3, 1, 2) if channels_last else states
        side = math.isqrt(states.shape[1])  # Class and register tokens precede the patches.
        return states[:, -side * side :].mT.unflatten(2, (side, side))


def _preprocessing(processor: Any) -> tuple[Sequence[float], Sequence[float], int]:
    """The channel means, the channel deviations and the image size that the model knows."""
    if timm := getattr(processor, "data_config", None):
        return timm["mean"], timm["std"], timm["input_size"][-1]
    size = processor.crop_size if getattr(processor, "do_center_crop", False) else processor.size
    side = size.get("height") or size.get("shortest_edge")
    if not processor.do_normalize:
        return (0.0, 0.0, 0.0), (1.0, 1.0, 1.0), side
    return processor.image_mean, processor.image_std, side
