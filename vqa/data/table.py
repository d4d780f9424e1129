"""A user's table of questions: CSV, TSV or JSON Lines."""

import csv
import io
import json
import posixpath
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import msgspec

from vqa.data.records import Question, Source
from vqa.data.splits import set_aside
from vqa.errors import UserError
from vqa.files import read_text

REQUIRED = ("image", "question", "answer")
COLUMNS = (*REQUIRED, "split")
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
VAL_FRACTION = 0.1
HEADER_SEARCH_LINES = 50

Row = tuple[int, dict[str, object]]  # A line number, and the cells by lower-case column name.


def read_table(path: Path) -> Source:
    text = read_text(path)
    is_json = path.suffix.lower() in (".jsonl", ".ndjson", ".json")
    rows = list(_json_rows(path, text) if is_json else _delimited_rows(path, text))
    if not rows:
        raise UserError(f"{path} holds no questions.")
    has_splits = any(cells.get("split") for _, cells in rows)
    questions = [
        _question(number, cells, has_splits, f"{path}, line {line}")
        for number, (line, cells) in enumerate(rows)
    ]
    photos = {image: path.parent / image for image in dict.fromkeys(q.image for q in questions)}
    if not has_splits:
        val = set_aside(photos, VAL_FRACTION)
        questions = [
            msgspec.structs.replace(q, split="val") if q.image in val else q for q in questions
        ]
    return Source(questions, photos)


def _question(number: int, cells: dict[str, object], has_splits: bool, where: str) -> Question:
    def text(column: str, value: object) -> str:
        if value is not None and not isinstance(value, str):
            raise UserError(f"{where}: the {column} must be text, not {json.dumps(value):.40}.")
        if not value or not value.strip():
            raise UserError(f"{where}: the {column} is empty. Fill it in, or remove the row.")
        return value.strip() if column == "image" else " ".join(value.split())

    image = posixpath.normpath(text("image", cells.get("image")).replace("\\", "/"))
    question = text("question", cells.get("question"))
    name = text("split", cells.get("split")) if has_splits else "train"
    if (split := SPLIT_NAMES.get(name.lower())) is None:
        raise UserError(f"{where}: the split must be train, val or test, not {name!r}.")
    answer = cells.get("answer")
    if split == "test" and answer in (None, "", []):
        return Question(number, split, image, question)
    answers = answer if isinstance(answer, list) and answer else [answer]
    return Question(number, split, image, question, tuple(text("answer", a) for a in answers))


def _json_rows(path: Path, text: str) -> Iterator[Row]:
    decoder = json.JSONDecoder(parse_int=str, parse_float=str)  # Numbers keep their spelling.
    for line, content in enumerate(text.split("\n"), 1):
        if not content.strip():
            continue
        problem = f"{path}, line {line}: each line must be one JSON object"
        try:
            record = decoder.decode(content)
        except (ValueError, RecursionError) as error:
            raise UserError(f"{problem} ({error}).") from error
        if not isinstance(record, dict):
            raise UserError(f"{problem}.")
        yield line, {key.strip().lower(): value for key, value in record.items()}


def _delimited_rows(path: Path, text: str) -> Iterator[Row]:
    lines = io.StringIO(text)
    header_line, delimiter, header = _find_header(path, lines)
    if repeated := [name for name in COLUMNS if header.count(name) > 1]:
        raise UserError(f"{path}, line {header_line}: the column {repeated[0]} appears twice.")
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = header_line + 1
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells) and [cell.lower() for cell in cells] != header:
                if len(cells) < len(header) or any(cells[len(header) :]):
                    raise UserError(
                        f"{path}, line {line}: {len(cells)} cells under {len(header)} columns. "
                        f"Give each column a cell, and quote text that contains {delimiter!r}."
                    )
                yield line, dict(zip(header, cells, strict=False))
            line = header_line + reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{path}, line {line}: {error}. Check its quotation marks.") from error


def _find_header(path: Path, lines: Iterator[str]) -> tuple[int, str, list[str]]:
    """Read up to the header. Return its line number, its delimiter and its column names."""
    for line, content in enumerate(islice(lines, HEADER_SEARCH_LINES), 1):
        for delimiter in ",\t;|":
            start = content[: csv.field_size_limit()].strip("\n")
            cells = next(csv.reader([start], delimiter=delimiter, skipinitialspace=True))
            names = [cell.strip().lower() for cell in cells]
            if set(REQUIRED) <= set(names):
                while not names[-1]:
                    names.pop()
                return line, delimiter, names
    raise UserError(
        f"{path} has no header with the columns image, question and answer "
        f"in its first {HEADER_SEARCH_LINES} lines."
    )
