"""Timing of several jobs in one run."""

import statistics
import time
from collections.abc import Callable, Mapping

import torch


def median_seconds(jobs: Mapping[str, Callable[[], object]], rounds: int = 5) -> dict[str, float]:
    """The median time of each job. They take turns, so that drift in the machine hits all alike."""
    times: dict[str, list[float]] = {name: [] for name in jobs}
    for job in jobs.values():
        job()
    for _ in range(rounds):
        for name, job in jobs.items():
            turn_ends = _now() + 0.5
            while (start := _now()) < turn_ends:
                job()
                times[name].append(_now() - start)
    return {name: statistics.median(values) for name, values in times.items()}


def seconds_of(job: Callable[[], object]) -> float:
    start = _now()
    job()
    return _now() - start


def describe_machine(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}"
    name = torch.cpu.get_capabilities().get("cpu_name")
    return f"{name}, {torch.get_num_threads()} threads, torch {torch.__version__}"


def _now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()
