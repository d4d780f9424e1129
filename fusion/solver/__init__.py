"""Rank-(Lr, Lr, 1) decomposition of a given tensor."""

from typing import Literal

Method = Literal["hirls", "agl"]
