"""The VQA accuracy, as the official evaluation script has computed it since March 2021."""

from vqa.accuracy.metric import Scores, score, vqa_accuracy
from vqa.accuracy.normalize import normalize_answer

__all__ = ["Scores", "normalize_answer", "score", "vqa_accuracy"]
