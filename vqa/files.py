"""Typed JSON files, and versioned folders that appear whole or not at all."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import msgspec

from vqa.errors import UserError

T = TypeVar("T")
STAGING = "partial-"


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


def read_json(path: Path, schema: type[T], what: str) -> T:
    """Read `path` as `schema`. `what` describes the expected file in the error."""
    try:
        return msgspec.json.decode(read_text(path), type=schema)
    except (msgspec.DecodeError, RecursionError) as error:
        raise UserError(f"{path} is not {what}: {error}") from error


def write_json(path: Path, value: object) -> None:
    path.write_bytes(msgspec.json.format(msgspec.json.encode(value)) + b"\n")


class _Versioned(msgspec.Struct):
    format: int


@dataclass(frozen=True)
class FolderFormat:
    """A kind of folder that we write, recognised by its manifest file."""

    name: str
    manifest: str
    version: int
    command: str

    def read_manifest(self, folder: Path, schema: type[T]) -> T:
        path = folder / self.manifest
        if not path.is_file():
            raise UserError(
                f"{folder} is not a {self.name}: it has no {self.manifest}. "
                f"`{self.command}` makes one."
            )
        what = f"the manifest of a {self.name}"
        if (found := read_json(path, _Versioned, what).format) > self.version:
            raise UserError(
                f"{folder} has format {found}, and this btd-vqa reads up to {self.version}. "
                "Upgrade btd-vqa."
            )
        return read_json(path, schema, what)

    def check_target(self, folder: Path, overwrite: bool) -> None:
        """Refuse a target that holds anything, unless it is of this kind and may be replaced."""
        if (folder / self.manifest).is_file():
            if not overwrite:
                raise UserError(
                    f"{folder} already holds a {self.name}. "
                    "Choose another --out, or pass --overwrite."
                )
        elif folder.exists() and not all(p.name.startswith(STAGING) for p in folder.iterdir()):
            raise UserError(f"{folder} exists and is not a {self.name}. Choose another --out.")

    @contextmanager
    def create(self, folder: Path, overwrite: bool) -> Iterator[Path]:
        """Yield an empty staging folder, whose files move into `folder` when the block succeeds.

        It lies inside `folder`, which may be a mount point or the working directory. The manifest
        moves last, so that no mix of old and new files can be opened.
        """
        self.check_target(folder, overwrite)
        is_new, staging = not folder.exists(), folder / f"{STAGING}{uuid.uuid4().hex[:8]}"
        staging.mkdir(parents=True)
        try:
            yield staging
        except BaseException:
            shutil.rmtree(staging)
            if is_new and not any(folder.iterdir()):
                folder.rmdir()
            raise
        if (folder / self.manifest).exists() and not overwrite:
            raise UserError(f"Another job filled {folder}. This {self.name} is in {staging}.")
        (folder / self.manifest).unlink(missing_ok=True)
        for path in sorted(staging.iterdir(), key=lambda path: path.name == self.manifest):
            if path.is_dir() and (folder / path.name).is_dir():
                shutil.rmtree(folder / path.name)
            path.replace(folder / path.name)
        staging.rmdir()
