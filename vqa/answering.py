"""Questions about photos, answered by a trained model."""

import hashlib
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.nn.utils.rnn import pad_sequence

from vqa.data.layouts import read_entries, regions_of
from vqa.data.photos import as_shown, is_photo, load_photo
from vqa.device import choose_device
from vqa.errors import UserError
from vqa.fusions import FusionFactory, builtin_fusion
from vqa.options import Device
from vqa.regions.base import Extractor, Regions
from vqa.regions.settings import RegionSettings
from vqa.run import Run
from vqa.threads import batched

Picture = str | Path | Image.Image | np.ndarray | Regions
"""A photo or its file; or features (regions, dim), or a file with those of one image."""
BATCH = 64
REMEMBERED_PHOTOS = 256


@dataclass(frozen=True)
class Answer:
    question: str
    top: list[tuple[str, float]]
    """The likeliest answers, with their probabilities."""
    attention: np.ndarray
    """(glimpses, regions). Each row sums to 1."""
    regions: Regions

    @property
    def answer(self) -> str:
        return self.top[0][0]

    def to_json(self) -> dict[str, Any]:
        return {
            "question": self.question,
            "answer": self.answer,
            "probability": self.top[0][1],
            "top": [{"answer": answer, "probability": value} for answer, value in self.top],
        }


class Answerer:
    """Needs only a run folder and the encoders that it names. It remembers recent photos."""

    def __init__(
        self, run: str | Path, device: Device = "auto", fusion: FusionFactory = builtin_fusion
    ) -> None:
        self.run, self._device = Run.load(Path(run), choose_device(device), fusion), device
        self._remembered: OrderedDict[bytes, Regions] = OrderedDict()

    def ask(self, image: Picture, question: str, top: int = 5) -> Answer:
        return self.ask_many([(image, question)], top)[0]

    def ask_many(self, pairs: Iterable[tuple[Picture, str]], top: int = 5) -> list[Answer]:
        """An answer for each pair of an image and a question."""
        if top < 1:
            raise UserError(f"--top must be at least 1, not {top}.")
        return [answer for batch in batched(pairs, BATCH) for answer in self._answer(batch, top)]

    @cached_property
    def extractor(self) -> Extractor:
        identity = self.run.manifest.extractor
        if identity.kind in ("imported", "detections"):
            raise UserError(
                f"This model cannot take a photo. It was trained on {identity}, for which another "
                "program ran the detector. Give it features that were made in the same way."
            )
        fix = "Set extractor.name in the run's run.json to a copy of the original."
        try:
            extractor = RegionSettings.of(identity, self._device).build()
        except FileNotFoundError as error:
            raise UserError(f"The extractor {identity} is not there. {fix}") from error
        if not extractor.identity.matches(identity):
            raise UserError(f"The extractor was {identity}, and is now {extractor.identity}. {fix}")
        return extractor

    @torch.inference_mode()
    def _answer(self, pairs: list[tuple[Picture, str]], top: int) -> list[Answer]:
        model, encoder, answers = self.run.model, self.run.encoder, self.run.manifest.answers
        texts = [" ".join(question.split()) for _, question in pairs]
        vectors = encoder(encoder.tokenize(texts))
        images = self._regions([image for image, _ in pairs])
        features = pad_sequence([torch.tensor(r.features) for r in images], batch_first=True)
        counts = torch.tensor([len(regions.features) for regions in images])
        mask = (torch.arange(features.shape[1]) < counts.unsqueeze(1)).to(vectors.device)
        logits, attention = model.explain(vectors, features.to(vectors.device), mask, None)
        values, classes = (
            part.tolist() for part in logits.softmax(-1).topk(min(top, len(answers)))
        )
        return [
            Answer(
                texts[n],
                [(answers[c], value) for c, value in zip(classes[n], values[n], strict=True)],
                attention[n, :, : counts[n]].cpu().numpy(),
                images[n],
            )
            for n in range(len(pairs))
        ]

    def _regions(self, images: list[Picture]) -> list[Regions]:
        """Extract what is new in batches, and each photo once."""
        keys, found, new = {}, {}, {}
        for place, image in {_identity(image): image for image in images}.items():
            opened = self._open(image)
            if isinstance(opened, Regions):
                keys[place], found[place] = place, self._checked(opened)
                continue
            keys[place] = key = hashlib.sha256(
                repr(opened.size).encode() + opened.tobytes()
            ).digest()
            if key in self._remembered:
                found[key] = self._remembered.pop(key)
            elif key not in found:
                new[key] = self.extractor.pixels(opened)
        for batch in batched(new, self.extractor.batch_size if new else 1):
            extracted = self.extractor.run([new[key] for key in batch])
            found.update(zip(batch, map(self._checked, extracted), strict=True))
        self._remembered.update({k: v for k, v in found.items() if isinstance(k, bytes)})
        while len(self._remembered) > REMEMBERED_PHOTOS:
            self._remembered.popitem(last=False)
        return [found[keys[_identity(image)]] for image in images]

    def _open(self, image: Picture) -> Image.Image | Regions:
        if isinstance(image, Image.Image):
            return as_shown(image)
        if isinstance(image, np.ndarray):
            return Regions(image, np.zeros((len(image), 4)), (0, 0))
        if isinstance(image, Regions):
            return image
        path = Path(image)
        if self.run.manifest.extractor.kind not in ("imported", "detections") or is_photo(path):
            return load_photo(path)
        found = [entry.read() for entry in islice(read_entries(path), 2)]
        if len(found) != 1 or isinstance(found[0], str):
            cause = found[0] if len(found) == 1 else f"it has {'several' if found else 'none'}"
            raise UserError(f"{path} is not the features of one image: {cause}.")
        return found[0]

    def _checked(self, regions: Regions) -> Regions:
        """Rounded as a prepared set stores them, so that answers agree with `vqa evaluate`."""
        manifest, shape = self.run.manifest, regions.features.shape
        if shape[1:] != (manifest.region_dim,):
            raise UserError(
                f"These features have the shape {shape}, so they are from another extractor. "
                f"The model takes (regions, {manifest.region_dim}) from {manifest.extractor}."
            )
        try:
            kept = regions_of(regions.features, regions.boxes, regions.image_size)
        except ValueError as error:
            raise UserError(f"These features are unusable: {error}.") from error
        return Regions(kept.features.astype(np.float32), kept.boxes, kept.image_size)


def _identity(image: Picture) -> object:
    return str(image) if isinstance(image, str | Path) else id(image)
