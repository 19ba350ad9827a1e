"""ResNet-50, GPT-2 and BERT in plain PyTorch, with random weights. By default at their published sizes."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional


class Shape(NamedTuple):
    """Of a transformer."""

    vocabulary: int
    positions: int
    width: int = 768
    layers: int = 12
    heads: int = 12


GPT2_SMALL = Shape(vocabulary=50304, positions=1024)  # 50,257 tokens, padded for the tensor cores
BERT_BASE = Shape(vocabulary=30522, positions=512)


def _convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False), nn.BatchNorm2d(outputs)
    )


class _Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            _convolution(inputs, width, 1),
            nn.ReLU(inplace=True),
            _convolution(width, width, 3, stride),
            nn.ReLU(inplace=True),
            _convolution(width, 4 * width, 1),
        )
        same_shape = stride == 1 and inputs == 4 * width
        self.shortcut = nn.Identity() if same_shape else _convolution(inputs, 4 * width, 1, stride)

    def forward(self, images: Tensor) -> Tensor:
        return (self.branch(images) + self.shortcut(images)).relu_()


def resnet(width: int = 64, depths: tuple[int, ...] = (3, 4, 6, 3), classes: int = 1000) -> nn.Module:
    layers, channels = [_convolution(3, width, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)], width
    for stage, depth in enumerate(depths):
        for block in range(depth):
            layers.append(_Bottleneck(channels, width << stage, stride=2 if stage and not block else 1))
            channels = 4 * width << stage
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes))


class Cache(NamedTuple):
    """One layer's keys and values for decoding. Nothing changes shape, so a CUDA graph can hold a step."""

    keys: Tensor  # batch, head, position, channel
    values: Tensor
    position: Tensor  # of the new token
    visible: Tensor  # whether each position has been reached


class _DecoderLayer(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        width, self.heads = shape.width, shape.heads
        self.project_in = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.project_out = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width)
        )

    def forward(self, states: Tensor, cache: Cache | None) -> Tensor:
        queries, keys, values = (
            each.unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for each in self.project_in(states).chunk(3, dim=-1)
        )
        if cache is None:
            attended = functional.scaled_dot_product_attention(queries, keys, values, is_causal=True)
        else:
            keys = cache.keys.index_copy_(2, cache.position, keys)
            values = cache.values.index_copy_(2, cache.position, values)
            attended = functional.scaled_dot_product_attention(queries, keys, values, cache.visible)
        states = states + self.project_out(attended.transpose(1, 2).flatten(2))
        return states + self.feed_forward(states)


class Gpt2(nn.Module):
    def __init__(self, shape: Shape = GPT2_SMALL) -> None:
        super().__init__()
        self.tokens = nn.Embedding(shape.vocabulary, shape.width)
        self.positions = nn.Embedding(shape.positions, shape.width)
        self.layers = nn.ModuleList(_DecoderLayer(shape) for _ in range(shape.layers))
        self.norm = nn.LayerNorm(shape.width)
        for embedding in (self.tokens, self.positions):
            nn.init.normal_(embedding.weight, std=0.02)

    def forward(self, tokens: Tensor, positions: Tensor, caches: list[Cache] | None = None) -> Tensor:
        states = self.tokens(tokens) + self.positions(positions)
        for index, layer in enumerate(self.layers):
            states = layer(states, caches[index] if caches else None)
        return functional.linear(self.norm(states), self.tokens.weight)


class Bert(nn.Module):
    def __init__(self, shape: Shape = BERT_BASE) -> None:
        super().__init__()
        width = shape.width
        self.tokens = nn.Embedding(shape.vocabulary, width)
        self.positions = nn.Embedding(shape.positions, width)
        self.segments = nn.Embedding(2, width)
        layers = (
            nn.TransformerEncoderLayer(width, shape.heads, 4 * width, activation="gelu", batch_first=True)
            for _ in range(shape.layers)
        )
        self.encoder = nn.Sequential(nn.LayerNorm(width), *layers)
        self.pooler = nn.Sequential(nn.Linear(width, width), nn.Tanh())

    def forward(self, tokens: Tensor) -> Tensor:
        positions = self.positions.weight[: tokens.shape[1]]
        states = self.tokens(tokens) + positions + self.segments(torch.zeros_like(tokens))
        return self.pooler(self.encoder(states)[:, 0])
