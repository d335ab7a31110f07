"""Recommenders, with the inputs of the Criteo data: 13 numbers and 26 categories. The libraries have only the last."""

# mypy: allow-subclassing-any

import itertools

import torch
from torch import nn

from models.architectures import Architecture, from_library, ids, normal

NUMBERS, CATEGORIES, ROWS = 13, 26, 20000
FIELDS, BAG = 8, 20  # of DeepFM, and the categories in each
_CLICK = {"numbers": normal(NUMBERS), "categories": ids(ROWS, CATEGORIES)}


def _perceptron(*widths: int) -> nn.Module:
    return nn.Sequential(*(x for pair in itertools.pairwise(widths) for x in (nn.Linear(*pair), nn.ReLU())))


class _Features(nn.Module):
    """Gives one vector for the numbers, and one from each category's own table."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.bottom = _perceptron(NUMBERS, 512, 256, width)
        self.tables = nn.ModuleList(nn.Embedding(ROWS, width) for _ in range(CATEGORIES))

    def forward(self, numbers: torch.Tensor, categories: torch.Tensor) -> torch.Tensor:
        return torch.stack([self.bottom(numbers), *(table(categories[:, i]) for i, table in enumerate(self.tables))], 1)


class _DLRM(nn.Module):
    def __init__(self, width: int = 128) -> None:
        super().__init__()
        self.features = _Features(width)
        self.register_buffer("pairs", torch.tril_indices(CATEGORIES + 1, CATEGORIES + 1, -1))
        self.top = nn.Sequential(_perceptron(width + self.pairs.shape[1], 1024, 1024, 512, 256), nn.Linear(256, 1))

    def forward(self, numbers: torch.Tensor, categories: torch.Tensor) -> torch.Tensor:
        features = self.features(numbers, categories)
        interactions = (features @ features.transpose(1, 2))[:, self.pairs[0], self.pairs[1]]
        return self.top(torch.cat([features[:, 0], interactions], 1))


class _DeepAndCross(nn.Module):
    def __init__(self, width: int = 32, rank: int = 256) -> None:
        super().__init__()
        self.features, joined = _Features(width), width * (CATEGORIES + 1)
        self.crosses = nn.ModuleList(
            nn.Sequential(nn.Linear(joined, rank, bias=False), nn.Linear(rank, joined)) for _ in range(3)
        )
        self.top = nn.Sequential(_perceptron(joined, 1024, 512, 256), nn.Linear(256, 1))

    def forward(self, numbers: torch.Tensor, categories: torch.Tensor) -> torch.Tensor:
        x = first = self.features(numbers, categories).flatten(1)
        for cross in self.crosses:
            x = first * cross(x) + x
        return self.top(x)


class _DeepFM(nn.Module):
    """Each of its fields has several categories at once, which an EmbeddingBag sums."""

    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.EmbeddingBag(ROWS, width, mode="sum") for _ in range(FIELDS))
        self.top = nn.Sequential(_perceptron(width * (FIELDS + 1), 400, 400), nn.Linear(400, 1))

    def forward(self, categories: torch.Tensor) -> torch.Tensor:
        fields = torch.stack([table(categories[:, i]) for i, table in enumerate(self.tables)], 1) / BAG
        pairs = fields.sum(1).square() - fields.square().sum(1)
        return self.top(torch.cat([fields.flatten(1), pairs], 1))


ARCHITECTURES = {
    "deepfm": Architecture(_DeepFM, {"categories": ids(ROWS, FIELDS, BAG)}),
    "dlrm": Architecture(_DLRM, _CLICK),
    "dcn": Architecture(_DeepAndCross, _CLICK),
    "bert4rec": from_library(
        "transformers:BertForMaskedLM",
        {"items": ids(26744, 200)},
        lambda model, items: model.cls(model.bert(items)[0][:, -1]),
        vocab_size=26744,
        hidden_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=256,
    ),
}
