"""What PyTorch users expect of any layer."""

import copy
import io
from functools import partial

import pytest
import torch
from torch.testing import assert_close

from fusion import BlockFusion, BTDFusion, RankPruner

LAYERS = {
    "normalised": partial(BTDFusion, (7, 6), 2, rank=[3, 1, 4, 4]),
    "plain": partial(BTDFusion, (7, 6), 2, rank=[3, 1, 4, 4], normalize=False),
    "block": partial(BlockFusion, (7, 6), 2, mm_dim=11, chunks=3, rank=2),
}


@pytest.fixture(params=LAYERS)
def build(request):
    return LAYERS[request.param]


def inputs(batch=3, regions=9, device="cpu"):
    x, y = torch.randn(batch, 1, 7, device=device), torch.randn(batch, regions, 6, device=device)
    return (x, y) if regions > 1 else (x[:, 0], y[:, 0])


def test_device_and_dtype_arguments(build):
    layer = build(device="meta", dtype=torch.float64)
    assert {(p.device.type, p.dtype) for p in layer.parameters()} == {("meta", torch.float64)}
    assert "input_dims=(7, 6), output_dim=2" in repr(layer)
    assert layer(*(value.to("meta", torch.float64) for value in inputs())).shape == (3, 9, 2)


def test_a_layer_built_on_the_meta_device_can_be_initialised():
    layer = LAYERS["plain"](device="meta").to_empty(device="cpu")
    layer.reset_parameters()
    assert layer.ranks == [3, 1, 4, 4] and "blocks=4, ranks=1..4" in repr(layer)


def test_copies_compute_the_same_and_share_nothing(build):
    layer, (x, y) = build(), inputs()
    output, twin = layer(x, y), copy.deepcopy(layer)
    for parameter in layer.parameters():
        parameter.detach().zero_()
    assert_close(twin(x, y), output)


@pytest.mark.parametrize("regions", [1, 9])
def test_autocast(build, regions, device):
    layer, (x, y) = build(device=device), inputs(50, regions, device)
    with torch.autocast(device.type, torch.bfloat16):
        output = layer(x, y)
    output.sum().backward()
    assert output.dtype == torch.bfloat16
    assert (output - layer(x, y)).norm() < 0.05 * output.norm()
    assert all(p.grad.dtype == torch.float32 for p in layer.parameters())


@pytest.mark.parametrize("regions", [1, 9])
def test_compiles_without_graph_breaks(build, regions):
    torch.compiler.reset()
    layer, (x, y) = build(), inputs(regions=regions)
    outputs = torch.compile(layer, fullgraph=True, backend="aot_eager")(x, y), layer(x, y)
    assert_close(*outputs)
    assert_close(*(torch.autograd.grad(o.sum(), list(layer.parameters())) for o in outputs))


def test_a_compiled_layer_follows_pruning():
    torch.compiler.reset()
    layer = BTDFusion((7, 6), 2, 8, 4, dropout=0.1)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    optimizer = torch.optim.Adam(compiled.parameters(), lr=0.02)
    pruner = RankPruner(compiled, optimizer, 0.02, total_steps=100)
    for _ in range(100):
        x, y = inputs(32, 1)
        optimizer.zero_grad()
        (compiled(x, y) - x[:, :2] * y[:, :2]).square().mean().backward()
        optimizer.step()
        pruner.step()
    assert len(layer.a) < 32
    assert_close(compiled.eval()(x, y), layer(x, y))


def test_exports_with_any_batch_and_region_count(build):
    layer, batch, regions = build().eval(), torch.export.Dim("batch"), torch.export.Dim("regions")
    program = torch.export.export(
        layer, inputs(), dynamic_shapes=({0: batch}, {0: batch, 1: regions})
    )
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    exported = torch.export.load(file).module()
    for x, y in (inputs(1, 2), inputs(5, 40)):
        assert_close(exported(x, y), layer(x, y))
