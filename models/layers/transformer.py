"""C3TR: self-attention among the pixels of a feature map. Attribute names are YOLOv5's, so that its weights load."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.layers.csp import CrossStage
from models.registry import register_replaceable_layer

HEAD_COUNT = 4


class TransformerLayer(nn.Module):
    """Multi-head self-attention, then two linear layers, each with a residual. Takes (batch, tokens, width)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(width, width, bias=False) for _ in range(3))
        self.ma = nn.MultiheadAttention(width, HEAD_COUNT)
        self.fc1, self.fc2 = (nn.Linear(width, width, bias=False) for _ in range(2))

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = tokens + self._compute_attention(tokens)
        return tokens + self.fc2(self.fc1(tokens))

    def _compute_attention(self, tokens: Tensor) -> Tensor:
        """What `ma` computes. Its own forward stores a tokens x tokens matrix, and traces with a fixed token count."""
        batch, token_count, width = tokens.shape
        projections = zip(self.ma.in_proj_weight.chunk(3), self.ma.in_proj_bias.chunk(3), strict=True)
        query, key, value = (
            F.linear(linear(tokens), weight, bias).reshape(batch, token_count, HEAD_COUNT, -1).transpose(1, 2)
            for linear, (weight, bias) in zip((self.q, self.k, self.v), projections, strict=True)
        )
        if torch.jit.is_tracing():  # the fused operator does not export below ONNX opset 14
            attended = (query * self.ma.head_dim**-0.5 @ key.transpose(2, 3)).softmax(3) @ value
        else:
            attended = F.scaled_dot_product_attention(query, key, value)
        return self.ma.out_proj(attended.transpose(1, 2).reshape(batch, token_count, width))


class TransformerBlock(nn.Module):
    """Treats each pixel as a token: adds `linear` of it as an embedding, then runs the layers `tr`."""

    def __init__(self, width: int, repeats: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, width)
        self.tr = nn.Sequential(*(TransformerLayer(width) for _ in range(repeats)))

    def forward(self, x: Tensor) -> Tensor:
        batch, channels, height, width = x.shape
        tokens = x.permute(0, 2, 3, 1).reshape(batch, height * width, channels)
        return self.tr(tokens + self.linear(tokens)).reshape(batch, height, width, channels).permute(0, 3, 1, 2)


@register_replaceable_layer(takes=("repeats",))
class C3TR(CrossStage):
    """A C3 with one TransformerBlock of `repeats` layers for its bottlenecks. `shortcut` and `groups` are unused."""

    def __init__(
        self, c_in: int, c_out: int, shortcut: bool = True, groups: int = 1, expansion: float = 0.5, *, repeats: int = 1
    ) -> None:
        super().__init__(c_in, c_out, nn.Identity, 0, expansion)
        self.m = TransformerBlock(int(c_out * expansion), repeats)
