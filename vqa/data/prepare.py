"""Questions and photos to a prepared set."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from vqa.console import progress_bar, say
from vqa.data.official import read_official
from vqa.data.photos import check_photos, load_photo
from vqa.data.prepared import PREPARED, write_prepared
from vqa.data.records import Source
from vqa.data.table import read_table
from vqa.regions.base import Extractor, Regions
from vqa.regions.settings import RegionSettings


def read_source(path: Path) -> Source:
    """A folder of official VQA v2 files, or a table."""
    return read_official(path) if path.is_dir() else read_table(path)


def prepare(source: Source, out: Path, settings: RegionSettings, overwrite: bool = False) -> None:
    PREPARED.check_target(out, overwrite)
    check_photos(source.photos.values())
    extractor = settings.build()
    say(f"Extracting regions from {len(source.photos):,} photos with {extractor.identity}.")
    regions = _extract(source.photos, extractor, settings.batch_size)
    write_prepared(out, source.questions, regions, extractor.identity, overwrite)
    for split, count in Counter(question.split for question in source.questions).items():
        images = {question.image for question in source.questions if question.split == split}
        say(f"{split}: {count:,} questions on {len(images):,} photos")


def _extract(
    photos: dict[str, Path], extractor: Extractor, batch_size: int
) -> Iterator[tuple[str, Regions]]:
    names = list(photos)
    with progress_bar() as bar:
        task = bar.add_task("photos", total=len(names))
        for start in range(0, len(names), batch_size):
            batch = names[start : start + batch_size]
            yield from zip(batch, extractor([load_photo(photos[n]) for n in batch]), strict=True)
            bar.advance(task, len(batch))
