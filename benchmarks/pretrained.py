"""A pretrained VQA model as it is, on a sample of the reported split."""

import random
from collections import defaultdict
from pathlib import Path

import cyclopts
import torch
from msgspec.structs import replace
from transformers import AutoProcessor, BlipForQuestionAnswering

from vqa.accuracy import score
from vqa.accuracy.interval import interval
from vqa.accuracy.normalize import normalize_answer
from vqa.data.prepare import read_source
from vqa.data.records import by_split
from vqa.regions.photos import load_photo
from vqa.support.device import choose_precision

MAX_TOKENS = 12


def answers_of(blip, processor, photo, texts: list[str]) -> list[str]:
    """Greedy answers, as `generate` gives them, from one pass of the vision tower."""
    pixels = processor.image_processor(photo, return_tensors="pt").pixel_values
    image, config, answers = (
        blip.vision_model(pixels.to(blip.dtype))[0],
        blip.config.text_config,
        [],
    )
    for text in texts:
        ids = processor.tokenizer(text, return_tensors="pt").input_ids
        answer = blip.text_decoder.generate(
            torch.tensor([[config.bos_token_id]]),
            encoder_hidden_states=blip.text_encoder(ids, encoder_hidden_states=image)[0],
            eos_token_id=config.sep_token_id,
            pad_token_id=config.pad_token_id,
            max_new_tokens=MAX_TOKENS,
        )
        answers.append(processor.decode(answer[0], skip_special_tokens=True))
    return answers


def lenient(answer: str) -> str:
    """The official normalisation, which takes "two" for "2", with spaces for underscores."""
    return normalize_answer(answer.replace("_", " "))


@torch.inference_mode()
def main(source: Path, /, *, questions: int = 500, model: str = "Salesforce/blip-vqa-base") -> None:
    """Print its accuracy.

    Args:
        source: A table with a test or a val split.
        questions: Whole photos are drawn until they have so many questions.
        model: A BLIP model for question answering.
    """
    read, by_photo = read_source(source), defaultdict(list)
    splits = by_split(read.questions)
    for question in splits.get("test") or splits["val"]:
        by_photo[question.image].append(question)
    narrow = choose_precision(torch.device("cpu"), "auto") == "bf16"
    blip = BlipForQuestionAnswering.from_pretrained(
        model, dtype="bfloat16" if narrow else "float32"
    )
    processor, asked, answers = AutoProcessor.from_pretrained(model), [], []
    for image in random.Random(0).sample(sorted(by_photo), len(by_photo)):
        if len(asked) >= questions:
            break
        texts = [question.text for question in by_photo[image]]
        answers += map(lenient, answers_of(blip, processor, load_photo(read.photos[image]), texts))
        asked += [replace(q, answers=tuple(map(lenient, q.answers))) for q in by_photo[image]]
    scores = score(answers, asked, "match")
    low, high = interval(scores.per_question, [question.image for question in asked])
    print(f"{len(asked)} questions: {scores.overall:.1f} (95% interval: {low:.1f} to {high:.1f})")


if __name__ == "__main__":
    cyclopts.run(main)
