import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from benchmarks.peer import block_layer, block_module
from fusion import BlockFusion
from fusion.block import chunk_sizes

SHAPES = [
    ((5,), (5,)),
    ((1,), (1,)),
    ((3, 1), (3, 7)),
    ((3, 7), (3, 1)),
    ((), (6,)),
    ((2, 1), (3,)),
]


def as_block_computes(peer, x, y):
    """BLOCK takes two matrices, so the inputs are repeated to one shape."""
    shape = torch.broadcast_shapes(x.shape[:-1], y.shape[:-1])
    return peer([v.expand(*shape, -1).reshape(-1, v.shape[-1]) for v in (x, y)]).view(*shape, -1)


@pytest.mark.parametrize("shapes", SHAPES)
@pytest.mark.parametrize(("mm_dim", "chunks"), [(12, 3), (17, 4), (16, 7)])
@pytest.mark.parametrize("pos_norm", ["before_cat", "after_cat"])
@pytest.mark.parametrize("shared", [False, True])
def test_outputs_and_gradients_equal_blocks(shapes, mm_dim, chunks, pos_norm, shared):
    sizes = [9, 9 if shared else 8]
    options = {"mm_dim": mm_dim, "chunks": chunks, "rank": 3, "shared": shared}
    peer = block_layer(input_dims=sizes, output_dim=5, pos_norm=pos_norm, **options).double()
    layer = BlockFusion.from_block_state_dict(peer.state_dict(), pos_norm=pos_norm)
    assert sum(p.numel() for p in layer.parameters()) == peer.n_params
    inputs = [
        torch.randn(*s, n).double().requires_grad_() for s, n in zip(shapes, sizes, strict=True)
    ]
    ours, theirs = layer(*inputs), as_block_computes(peer, *inputs)
    assert_close(ours, theirs)
    weights = torch.randn_like(ours)
    assert_close(
        *(torch.autograd.grad(o, inputs, weights, retain_graph=True) for o in (ours, theirs))
    )
    for module, output in ((layer, ours), (peer, theirs)):
        output.backward(weights)
        for parameter in module.parameters():
            parameter.data = parameter.grad
    assert_close(layer.to_block_state_dict(), dict(peer.state_dict()))


@given(st.integers(1, 200), st.integers(1, 40))
def test_chunks_are_cut_as_block_cuts_them(extra, chunks):
    ours = chunk_sizes(chunks + extra, chunks)
    assert sum(ours) == chunks + extra and min(ours) > 0
    theirs = block_module("fusions.fusions").get_sizes_list(chunks + extra, chunks)
    assert ours == theirs or 0 in theirs  # BLOCK cannot run with an empty chunk.


@pytest.mark.parametrize("regions", [1, 50])
def test_multiplying_out_the_next_linear_layer_keeps_the_function(regions, device):
    layer, linear = BlockFusion((9, 8), 20, 12, 3, 2).to(device), torch.nn.Linear(20, 4).to(device)
    x, y = torch.randn(2, 1, 9, device=device), torch.randn(2, regions, 8, device=device)
    assert_close(layer.forward_through(linear, x, y), linear(layer(x, y)))


def test_a_layer_is_picked_out_of_a_whole_model():
    sizes = {"input_dims": [9, 8], "mm_dim": 12, "chunks": 3, "rank": 2}
    model = torch.nn.ModuleDict(
        {name: block_layer(output_dim=len(name), **sizes) for name in ("a", "bb")}
    )
    with pytest.raises(ValueError, match=r"'a\.', 'bb\.'"):
        BlockFusion.from_block_state_dict(model.state_dict())
    assert BlockFusion.from_block_state_dict(model.state_dict(), "bb.").output_dim == 2
    with pytest.raises(ValueError, match="merge_linears0"):
        BlockFusion.from_block_state_dict({"weight": torch.zeros(1)})


@pytest.mark.parametrize("option", ["dropout_input", "dropout_pre_lin", "dropout_output"])
def test_each_dropout_acts_in_training_only(option):
    layer, x, y = (
        BlockFusion((9, 8), 5, 12, 3, 2, **{option: 0.5}),
        torch.randn(9, 9),
        torch.randn(9, 8),
    )
    plain = BlockFusion.from_block_state_dict(layer.to_block_state_dict())
    assert not torch.allclose(layer(x, y), plain(x, y))
    assert_close(layer.eval()(x, y), plain(x, y))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_an_all_zero_chunk_stays_finite(dtype, device):
    layer = BlockFusion((9, 8), 5, 12, 3, 2, device=device, dtype=dtype)
    for parameter in layer.cores[0].parameters():
        parameter.detach()[0] = 0
    output = layer(*(torch.randn(4, size, device=device, dtype=dtype) for size in (9, 8)))
    output.sum().backward()
    assert all(t.isfinite().all() for t in (output, *(p.grad for p in layer.parameters())))
