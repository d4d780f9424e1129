"""Small tensor operations that the layers and the pruner share."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

TYPICAL_REGIONS = 36
DRAWS = 1 << 16  # The values that one draw of dropout can take.


def check_sizes(input_dims: Sequence[int], output_dim: int, more: bool = False) -> None:
    """`more` allows more than two inputs."""
    if (
        not (len(input_dims) == 2 or (more and len(input_dims) > 2))
        or min(*input_dims, output_dim) < 1
    ):
        raise ValueError(
            f"need two {'or more ' if more else ''}input sizes and an output size of at least 1, "
            f"not {input_dims} and {output_dim}"
        )


def check_dropout(*probabilities: float) -> None:
    for probability in probabilities:
        if not 0 <= probability < 1:
            raise ValueError(f"dropout must be at least 0 and below 1, not {probability}")


def meets_many(one: Tensor, many: Tensor) -> bool:
    """Whether the shapes are like (..., 1, I) and (..., N, J)."""
    return many.ndim > 1 and (one.ndim == 1 or one.shape[-2] == 1)


def typical_size(size: int) -> int:
    """The size to choose an order of computation by. In an export, a test would fix the size."""
    return TYPICAL_REGIONS if torch.compiler.is_exporting() else size


def check_inputs(inputs: Sequence[Tensor], input_dims: Sequence[int]) -> None:
    if [value.shape[-1:] for value in inputs] != [(size,) for size in input_dims]:
        raise ValueError(
            f"the inputs must end in dimensions of {' and '.join(map(str, input_dims))}, "
            f"but their shapes are {' and '.join(str(tuple(value.shape)) for value in inputs)}"
        )


def dropout(x: Tensor, probability: float, training: bool) -> Tensor:
    """As `F.dropout`, whose draws are slower on a CPU than NumPy's. torch's seed decides these."""
    if not training or not probability or x.device.type != "cpu" or torch.compiler.is_compiling():
        return F.dropout(x, probability, training)
    count, dropped = x.numel(), min(round(probability * DRAWS), DRAWS - 1)
    draws = np.random.SFC64(int(torch.randint(1 << 62, ()))).random_raw(-(-count // 4))
    kept = torch.from_numpy((draws.view(np.uint16)[:count] >= dropped).view(np.uint8))
    return x * kept.view(x.shape).to(x.dtype).mul_(DRAWS / (DRAWS - dropped))


def replace_data(parameter: nn.Parameter, data: Tensor) -> None:
    """Give a parameter another shape while optimisers and other holders keep referring to it."""
    parameter.grad = None
    # A graph that is still referenced (the last loss, say) keeps the parameter's gradient
    # accumulator alive, with the old shape. Autograd drops that node only on a change of dtype.
    other = torch.float16 if data.dtype == torch.float32 else torch.float32
    parameter.data = data.new_empty(0, dtype=other)
    parameter.data = data


def as_rows(tensor: Tensor) -> Tensor:
    """View a bias as a matrix with one column. A matrix stays as it is."""
    return tensor.view(len(tensor), -1)
