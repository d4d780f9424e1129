"""Photos as a viewer shows them: upright, 8-bit RGB."""

from collections.abc import Collection
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from vqa.errors import UserError, listing

# Pillow's other readers include EPS, which runs the file in Ghostscript.
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF")
_UNREADABLE = (OSError, ValueError, SyntaxError, Image.DecompressionBombError)


def load_photo(path: Path) -> Image.Image:
    try:
        with Image.open(path, formats=FORMATS) as file:
            photo = ImageOps.exif_transpose(file)
    except _UNREADABLE as error:
        raise UserError(f"Cannot read the photo {path}: {error}") from error
    if photo.mode.startswith("I"):  # convert() would clip 16-bit values at 255.
        photo = Image.fromarray((np.asarray(photo).clip(0, 65535) >> 8).astype(np.uint8))
    if photo.has_transparency_data:
        white = Image.new("RGBA", photo.size, "white")
        photo = Image.alpha_composite(white, photo.convert("RGBA"))
    return photo.convert("RGB")


def check_photos(paths: Collection[Path]) -> None:
    """Name all photos that are missing or have no valid header, before extraction starts."""
    faults = []
    for path in paths:
        try:
            Image.open(path, formats=FORMATS).close()
        except FileNotFoundError:
            faults.append(f"{path} (missing)")
        except Image.DecompressionBombError:
            faults.append(f"{path} (too many pixels)")
        except _UNREADABLE:
            faults.append(f"{path} (not a readable image)")
    if faults:
        raise UserError(f"{len(faults)} of {len(paths)} photos are unusable: {listing(faults)}.")
