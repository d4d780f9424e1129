"""What every source of questions is read into."""

from dataclasses import dataclass

import msgspec

from vqa.files import File


class Question(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    id: int
    split: str
    image: str
    text: str
    answers: tuple[str, ...] = ()
    answer_type: str | None = None
    question_type: str | None = None


@dataclass(frozen=True)
class Source:
    questions: list[Question]
    photos: dict[str, File]
    """The file behind each `Question.image`."""
