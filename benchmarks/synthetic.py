"""Generated data with the proportions of VQA v2, so that timings need no download."""

import base64
from collections.abc import Iterator
from pathlib import Path

import msgspec
import numpy as np

from benchmarks.peer import REGION_DIM, REGIONS
from vqa.data.prepared import write_prepared
from vqa.data.records import Question
from vqa.regions.base import ExtractorId, Regions

QUESTIONS, TRAIN_SHARE, QUESTIONS_PER_IMAGE = 658_111, 443_757 / 658_111, 658_111 / 123_287
WORDS = [f"w{number}" for number in range(12_000)]
DISTINCT_TEXTS = 0.4  # A guess: many questions repeat.
NAMES = {"train": "train2014", "val": "val2014"}


def questions(count: int, images: int, answers: int = 20_000) -> list[Question]:
    """About six words to a question, and ten answers that mostly agree, from a long tail."""
    random = np.random.default_rng(0)
    lengths = 3 + random.poisson(3.2, round(count * DISTINCT_TEXTS))
    words = np.split(random.zipf(1.2, lengths.sum()) % len(WORDS), lengths.cumsum()[:-1])
    texts = [" ".join(WORDS[word] for word in text) + "?" for text in words]
    names = [f"answer {number}" for number in range(answers)]
    given = random.zipf(1.15, (count, 10)) % answers
    given = np.where(random.random((count, 10)) < 0.7, given[:, :1], given)
    rows = []
    for number, references in enumerate(given.tolist()):
        image = number * images // count
        split = "train" if image < TRAIN_SHARE * images else "val"
        name, text = f"COCO_{NAMES[split]}_{image:012}", texts[number % len(texts)]
        rows.append(
            Question(number, split, name, text, tuple(names[n] for n in references), "other")
        )
    return rows


def regions(rows: list[Question]) -> Iterator[tuple[str, Regions]]:
    random = np.random.default_rng(0)
    pool = random.standard_normal((4096, REGION_DIM), np.float32).clip(0)
    boxes = np.tile(np.array([0, 0, 640, 480], np.float32), (REGIONS, 1))
    for image in dict.fromkeys(question.image for question in rows):
        yield image, Regions(pool[random.integers(len(pool), size=REGIONS)], boxes, (640, 480))


def write_set(folder: Path, rows: list[Question]) -> None:
    write_prepared(folder, rows, regions(rows), ExtractorId.imported("generated", REGION_DIM))


def write_official(folder: Path, rows: list[Question]) -> None:
    for split, name in NAMES.items():
        part = [question for question in rows if question.split == split]
        asked = [
            {"image_id": int(q.image[-12:]), "question": q.text, "question_id": q.id} for q in part
        ]
        path = folder / f"v2_OpenEnded_mscoco_{name}_questions.json"
        path.write_bytes(msgspec.json.encode({"questions": asked}))
        notes = [msgspec.Raw(msgspec.json.encode(_annotation(question))) for question in part]
        path = folder / f"v2_mscoco_{name}_annotations.json"
        path.write_bytes(msgspec.json.encode({"annotations": notes}))


def _annotation(question: Question) -> dict[str, object]:
    answers = [
        {"answer": answer, "answer_confidence": "yes", "answer_id": number}
        for number, answer in enumerate(question.answers, 1)
    ]
    kinds = {"answer_type": "other", "question_type": "what is"}
    return {"question_id": question.id, "answers": answers, **kinds}


def write_tsv(path: Path, rows: list[Question]) -> None:
    with path.open("wb") as file:
        for image, found in regions(rows):
            values = (base64.b64encode(part) for part in (found.boxes, found.features))
            file.write(b"%d\t640\t480\t%d\t%s\t%s\n" % (int(image[-12:]), REGIONS, *values))


def write_text_model(folder: Path) -> str:
    """The default text encoder's architecture, with random weights."""
    from transformers import BertConfig, BertModel, BertTokenizer
    from transformers.utils import logging

    logging.disable_progress_bar()
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "?", *WORDS]
    BertTokenizer(vocab={token: n for n, token in enumerate(tokens)}).save_pretrained(folder)
    sizes = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
    BertModel(BertConfig(**sizes)).save_pretrained(folder)
    return str(folder)
