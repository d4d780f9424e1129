"""The interface of a question encoder."""

from abc import abstractmethod
from collections.abc import Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vqa.model.batch import PARTS, by_length
from vqa.model.text.tokens import Splitter
from vqa.support.device import upload
from vqa.support.threads import batched

Tokens = Sequence[Sequence[int]]
PART_SIZE = 32  # Questions. Padding costs an encoder more than a new shape does.


class TextEncoder(nn.Module, Splitter):
    """Maps the tokens of each question to a sequence of states. It starts frozen."""

    version = ""
    """Changes with anything that changes its states, a trained weight included."""
    dim: int
    layers = 0
    """How many layers of a transformer are in use."""
    per_token = True
    """False if it gives one state for a whole question."""
    overhead = 40
    """The cost of one more pass on a CPU, in tokens."""
    state_dtype = torch.float32
    """What its states are rounded to while it is frozen."""

    @abstractmethod
    def states(self, ids: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """(B, T) to the states (B, at most T, dim) and their mask."""

    @abstractmethod
    def tunable(self) -> dict[str, nn.Parameter]:
        """The parameters that --text-lr trains."""

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def encode(self, ids: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """As `states`, without computing on much padding."""

        def run(rows: Tensor | slice, width: int) -> tuple[Tensor, Tensor]:
            states, kept = self.states(ids[rows, :width], mask[rows, :width])
            missing = mask.shape[1] - width if self.per_token else 0
            return F.pad(states, (0, 0, 0, missing)), F.pad(kept, (0, missing))

        states, kept = by_length(run, mask, self.overhead, max(PARTS, len(ids) // PART_SIZE))
        return states, kept

    @torch.no_grad()
    def forward(self, tokens: Tokens) -> Tensor:
        """The frozen states (questions, T, dim) on the encoder's device, with zeros as padding."""
        return self.frozen_states(*self.padded(tokens))

    def meanings(self, texts: Sequence[str]) -> Tensor:
        """(texts, dim): the mean state of each text's first tokens."""
        means = []
        for part in batched(texts, 512):
            states = self([ids[: self.max_tokens] for ids in self.split(part)])
            means.append(states.sum(1) / present(states).sum(1, keepdim=True))
        return torch.cat(means)

    def frozen_states(self, ids: Tensor, mask: Tensor) -> Tensor:
        states, mask = self.encode(ids, mask)
        limit = torch.finfo(self.state_dtype).max
        states = states.float().clamp(-limit, limit).to(self.state_dtype).float()
        return states.masked_fill(~mask.unsqueeze(-1), 0)

    def padded(self, tokens: Tokens) -> tuple[Tensor, Tensor]:
        """The ids and their mask, on the encoder's device."""
        lengths = np.fromiter(map(len, tokens), np.int64)
        mask = np.arange(self.width(int(lengths.max()))) < lengths[:, None]
        ids = np.zeros(mask.shape, np.int64)
        ids[mask] = np.fromiter(chain.from_iterable(tokens), np.int64)
        return upload(torch.from_numpy(ids), self.device), upload(torch.tensor(mask), self.device)

    def width(self, longest: int) -> int:
        """The padded length of a batch. On a GPU, each length needs a CUDA graph of its own."""
        rounds = self.device.type == "cuda" and longest > 1
        return min(self.max_tokens, -(-longest // 8) * 8) if rounds else longest


def present(states: Tensor) -> Tensor:
    """The mask of states that are padded with zeros. A question has at least one."""
    first = torch.arange(states.shape[1], device=states.device) == 0
    return states.ne(0).any(-1) | first
