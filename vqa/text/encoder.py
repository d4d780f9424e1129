"""A frozen transformers model as a question encoder."""

from collections.abc import Sequence

import msgspec
import torch
from torch import Tensor

from vqa.console import progress_bar
from vqa.errors import UserError
from vqa.pretrained import load_model, loading, portable_name

MAX_TOKENS = 256
BATCH = 128


class EncoderId(msgspec.Struct, frozen=True):
    name: str
    weights: str
    """A fingerprint of the weights."""


class TextEncoder:
    """The mean of the last hidden states over a question's tokens."""

    def __init__(self, name: str, device: torch.device) -> None:
        from transformers import AutoTokenizer

        with loading(name, "--text-encoder"):
            self._tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            model, weights = load_model(name)
        self._model = (model.get_encoder() if model.config.is_encoder_decoder else model).to(device)
        self._device = device
        self.identity = EncoderId(portable_name(name), weights)

    def tokenize(self, questions: Sequence[str]) -> list[list[int]]:
        """Refuses a question that is too long, where a tokenizer would cut it short."""
        tokens = self._tokenizer(list(questions), return_attention_mask=False)["input_ids"]
        limit = min(MAX_TOKENS, self._tokenizer.model_max_length)
        for question, ids in zip(questions, tokens, strict=True):
            if not 0 < len(ids) <= limit:
                raise UserError(
                    f"The question {question[:60]!r} has {len(ids)} tokens, "
                    f"and the limits are 1 and {limit}."
                )
        return tokens

    @torch.no_grad()
    def __call__(self, questions: Sequence[str]) -> Tensor:
        """(questions, dim), float32, on the CPU."""
        tokens = self.tokenize(questions)
        by_length: dict[int, list[int]] = {}  # Batches of one length need no padding.
        for row, ids in enumerate(tokens):
            by_length.setdefault(len(ids), []).append(row)
        vectors = torch.empty(len(tokens), self._model.config.hidden_size)
        with progress_bar() as bar:
            task = bar.add_task("questions", total=len(tokens))
            for group in by_length.values():
                for start in range(0, len(group), BATCH):
                    rows = group[start : start + BATCH]
                    batch = torch.tensor([tokens[row] for row in rows], device=self._device)
                    output = self._model(input_ids=batch, attention_mask=torch.ones_like(batch))
                    vectors[rows] = output.last_hidden_state.mean(1).cpu()
                    bar.advance(task, len(rows))
        return vectors
