"""Each of the papers' layers against its definition, written without optimizations."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from models.heads import anchor as heads
from models.layers import attention, conv, faster, grouped, upsample
from tests.helpers import randomize_weights


def assert_matches_definition(layer, compute_expected, channels=16):
    """Compare `layer` with `compute_expected` in training mode: in value, and in every gradient."""
    layer = randomize_weights(layer).double()
    x = torch.randn(2, channels, 5, 4, dtype=torch.double, requires_grad=True)
    actual, expected = layer(x), compute_expected(layer, x)
    torch.testing.assert_close(actual, expected)
    output_gradient, inputs = torch.randn_like(expected), [x, *layer.parameters()]
    torch.testing.assert_close(
        torch.autograd.grad(actual, inputs, output_gradient), torch.autograd.grad(expected, inputs, output_gradient)
    )


def apply_batch_norm(bn, x):
    mean, variance = x.mean((0, 2, 3), keepdim=True), x.var((0, 2, 3), keepdim=True, correction=0)
    return (x - mean) / (variance + 0.001).sqrt() * bn.weight[:, None, None] + bn.bias[:, None, None]


def test_faster_block_convolves_a_quarter_of_the_channels():
    def compute_expected(block, x):
        mixed = torch.cat([F.conv2d(x[:, :4], block.partial.weight, padding=1), x[:, 4:]], 1)
        return x + F.conv2d(
            F.gelu(apply_batch_norm(block.expand.bn, F.conv2d(mixed, block.expand.conv.weight))), block.project.weight
        )

    assert_matches_definition(faster.FasterBlock(16, 2), compute_expected)


def test_coordinate_attention_gates_rows_and_columns():
    def compute_expected(layer, x):
        rows, columns = F.adaptive_avg_pool2d(x, (5, 1)), F.adaptive_avg_pool2d(x, (1, 4)).permute(0, 1, 3, 2)
        squeezed = F.hardswish(apply_batch_norm(layer.squeeze.bn, layer.squeeze.conv(torch.cat([rows, columns], 2))))
        rows, columns = squeezed.split([5, 4], 2)
        return torch.einsum(
            "bchw,bch,bcw->bchw",
            x,
            layer.row_gate(rows).sigmoid()[..., 0],
            layer.column_gate(columns).sigmoid()[..., 0],
        )

    assert_matches_definition(attention.CoordinateAttention(16), compute_expected)


def test_channel_attention_gates_each_channel():
    def compute_squeeze_excite(layer, x):
        hidden = (x.mean((2, 3)) @ layer.gate[0].weight.flatten(1).T).relu()
        return x * (hidden @ layer.gate[2].weight.flatten(1).T).sigmoid()[..., None, None]

    def compute_efficient_attention(layer, x):
        means, taps = F.pad(x.mean((2, 3)), (1, 1)), layer.gate.weight.flatten()
        return x * sum(taps[tap] * means[:, tap : tap + 16] for tap in range(3)).sigmoid()[..., None, None]

    assert_matches_definition(attention.SqueezeExcite(16, 4), compute_squeeze_excite)
    assert_matches_definition(attention.EfficientChannelAttention(16), compute_efficient_attention)


def compute_ldw(branch, z):
    pointwise, *depthwise, bn, _ = branch
    z = F.conv2d(z, pointwise.weight)
    for convolution in depthwise:
        z = F.conv2d(z, convolution.weight, padding=1, groups=z.shape[1])
    return apply_batch_norm(bn, z).relu()


@pytest.mark.parametrize(
    ("build", "compute_branch", "convolution_count"),
    [
        (attention.build_ema, lambda branch, z: F.conv2d(z, branch.weight, branch.bias, padding=1), 2),
        (lambda width, groups: attention.build_ldw_ema(width, groups, (3,)), compute_ldw, 3),
        (attention.build_ldw_ema, compute_ldw, 6),
    ],
)
def test_multi_scale_attention_gates_each_group(build, compute_branch, convolution_count):
    def compute_cross_logits(u, v):
        return sum(torch.einsum("bc,bchw->bhw", a.mean((2, 3)).softmax(1), b) for a, b in ((u, v), (v, u)))

    def compute_expected(layer, x):
        z = torch.stack([image[first : first + 4] for image in x for first in range(0, 16, 4)])
        rows, columns = (layer.strip_gate(z.mean(axis, keepdim=True)).sigmoid() for axis in (3, 2))
        u = F.instance_norm(z * rows * columns, weight=layer.norm.weight, bias=layer.norm.bias)
        logits = sum(compute_cross_logits(u, compute_branch(branch, z)) for branch in layer.branches)
        return (z * logits.sigmoid()[:, None]).reshape(x.shape)

    layer = build(16, 4)
    assert sum(isinstance(module, torch.nn.Conv2d) for module in layer.modules()) == convolution_count
    assert_matches_definition(layer, compute_expected)


@pytest.mark.parametrize(("kernel", "trailing"), [(3, True), (5, False)])
def test_carafe_mixes_each_parents_neighborhood(kernel, trailing):
    def compute_expected(layer, x):
        logits, padded = layer.encode(layer.compress(x)), F.pad(x, (kernel // 2,) * 4)
        output = x.new_zeros(2, 16, 10, 8)
        for row, column in itertools.product(range(10), range(8)):
            weights = logits[:, row % 2 * 2 + column % 2 :: 4, row // 2, column // 2].softmax(1)
            patch = padded[:, :, row // 2 : row // 2 + kernel, column // 2 : column // 2 + kernel].flatten(2)
            output[:, :, row, column] = (patch * weights[:, None]).sum(2)
        return layer.trailing(output) if trailing else output

    assert_matches_definition(upsample.CARAFE(16, None, 3, kernel, trailing), compute_expected)


def test_upsamplers_start_as_nearest_neighbor():
    x = torch.rand(1, 16, 6, 6)
    nearest = F.interpolate(x, scale_factor=2)
    torch.testing.assert_close(upsample.TransposedUpsample(16)(x), nearest)
    torch.testing.assert_close(upsample.CARAFE(16)(x), nearest, atol=0.03, rtol=0)


@pytest.mark.parametrize("c_out", [4, 8, 32, 64])
def test_an_interleaved_convolution_is_a_grouped_one_with_channels_renumbered(c_out):
    groups = min(16, c_out)

    def compute_expected(layer, x):
        inputs, outputs = (torch.arange(count).view(-1, groups).T.flatten() for count in (16, c_out))
        return F.conv2d(x[:, inputs], layer.weight[outputs], layer.bias[outputs], padding=1, groups=groups)[
            :, outputs.argsort()
        ]

    assert_matches_definition(grouped.InterleavedConv2d(16, c_out, 3, padding=1, groups=groups), compute_expected)


@pytest.mark.parametrize("head_class", [heads.ADH, heads.LADH])
def test_decoupled_heads_join_their_branches_by_anchor(head_class):
    head = head_class([16], 2, 3, 32, strides=[8], scale_width=int)
    assert head.objectness[0][-1].bias.mean().item() == pytest.approx(-6.68, abs=0.3)  # ln(8 / 80²)
    x = torch.randn(2, 16, 5, 4)
    box, objectness, classes = head.box[0](x), head.objectness[0](x), head.classes[0](x)
    for anchor in range(3):
        parts = (
            box[:, 4 * anchor : 4 * anchor + 4],
            objectness[:, anchor : anchor + 1],
            classes[:, 2 * anchor : 2 * anchor + 2],
        )
        torch.testing.assert_close(head([x])[0][:, anchor], torch.cat(parts, 1).permute(0, 2, 3, 1))


@pytest.mark.parametrize(("position", "count"), [("top", 3), ("bottom", 1), ("both", 4)])
def test_lec_position_selects_the_attention_slots(position, count):
    block = attention.build_lec(16, 32, True, position, repeats=3)
    assert sum(isinstance(module, attention.MultiScaleAttention) for module in block.modules()) == count


def test_c3ca_variant_orders_attention_and_convolution():
    def build_definition(order):
        def forward(block, x):
            y = block.cv1(x)
            for name in order:
                y = getattr(block.m[0], name)(y)
            return block.cv3(torch.cat([y, block.cv2(x)], 1))

        return forward

    assert_matches_definition(attention.build_c3ca(16, 16, False, "a"), build_definition(["cv1", "between", "cv2"]))
    assert_matches_definition(attention.build_c3ca(16, 16, False, "b"), build_definition(["cv1", "cv2", "after"]))


def test_focus_has_yolov5s_channel_order():
    focus = conv.Focus(1, 8)
    focus.conv = torch.nn.Identity()
    assert focus(torch.tensor([[[[0.0, 1], [10, 11]]]])).flatten().tolist() == [0, 10, 1, 11]
