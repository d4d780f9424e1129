"""A transformers model as a question encoder."""

from typing import Self

import torch
from torch import Tensor, nn

from vqa.device import upload
from vqa.options import portable_name
from vqa.pretrained import load_model, loading
from vqa.text.encoder import MAX_TOKENS, EncoderId, TextEncoder, Tokens
from vqa.threads import batched


class TransformerEncoder(TextEncoder):
    """The mean of the last hidden states over a question's tokens."""

    def __init__(self, name: str) -> None:
        from transformers import AutoTokenizer

        super().__init__()
        with loading(name, "--text-encoder"):
            self._tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            model, weights = load_model(name)
        self.model = model.get_encoder() if model.config.is_encoder_decoder else model
        self.identity = EncoderId(portable_name(name), weights)
        self.dim = model.config.hidden_size
        self.max_tokens = min(MAX_TOKENS, self._tokenizer.model_max_length)

    def split(self, questions: list[str]) -> list[list[int]]:
        tokens = self._tokenizer(questions, return_attention_mask=False)["input_ids"]
        return [ids or [self._tokenizer.unk_token_id or 0] for ids in tokens]

    def forward(self, tokens: Tokens) -> Tensor:
        device = self.model.device
        by_length = sorted(range(len(tokens)), key=lambda row: len(tokens[row]))
        vectors = []
        # On a CPU, small passes with little padding are faster than a large one.
        for rows in batched(by_length, 32 if device.type == "cpu" else 512):
            width = len(tokens[rows[-1]])
            padded = [[*tokens[row], *[-1] * (width - len(tokens[row]))] for row in rows]
            ids = upload(torch.tensor(padded), device)
            mask = ids >= 0
            states = self.model(input_ids=ids.clamp_min(0), attention_mask=mask).last_hidden_state
            vectors.append((states * mask.unsqueeze(-1)).sum(1) / mask.sum(1, keepdim=True))
        return torch.cat(vectors)[upload(torch.tensor(by_length).argsort(), device)]

    def tunable(self) -> dict[str, nn.Parameter]:
        """All but the word embeddings, of which training sees few, and the unused pooler."""
        words = self.model.get_input_embeddings().weight
        return {k: p for k, p in self.named_parameters() if p is not words and "pooler" not in k}

    def train(self, mode: bool = True) -> Self:
        """The encoder's own dropout stays off."""
        return super().train(False)
