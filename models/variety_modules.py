"""Small PyTorch modules of kinds that neither torchvision nor transformers builds at this size."""

# mypy: allow-subclassing-any

import torch
import torchvision
from torch import nn
from torch.nn import functional

from models.decoder_torch import WithCache


class OneLayerWithCache(nn.Module):
    def __init__(self, decoder: nn.Module) -> None:
        super().__init__()
        self.decoder = WithCache(decoder)

    def forward(self, input_ids: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(self.decoder(input_ids, [keys, values]))


class UNet(nn.Module):
    """One level of a diffusion U-Net: GroupNorm, a time embedding, attention over pixels and a skip connection."""

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.stem, self.time = nn.Conv2d(4, width, 3, padding=1), nn.Linear(width, width)
        self.down = nn.Sequential(nn.GroupNorm(8, width), nn.SiLU(), nn.Conv2d(width, 2 * width, 3, 2, 1))
        self.norm, self.qkv = nn.GroupNorm(8, 2 * width), nn.Conv2d(2 * width, 6 * width, 1)
        self.up = nn.Sequential(nn.GroupNorm(8, 3 * width), nn.SiLU(), nn.Conv2d(3 * width, 4, 3, padding=1))
        self.register_buffer("frequencies", torch.exp(-torch.arange(width // 2) / 2))

    def forward(self, latent: torch.Tensor, step: torch.Tensor) -> torch.Tensor:
        angles = step[:, None] * self.frequencies
        skip = self.stem(latent) + self.time(torch.cat([angles.sin(), angles.cos()], 1))[:, :, None, None]
        x = self.down(skip)
        query, key, value = self.qkv(self.norm(x)).flatten(2).transpose(1, 2)[:, None].chunk(3, -1)
        x = x + functional.scaled_dot_product_attention(query, key, value)[:, 0].transpose(1, 2).reshape(x.shape)
        return self.up(torch.cat([functional.interpolate(x, scale_factor=2.0), skip], 1))


class Tagger(nn.Module):
    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.words, self.head = nn.Embedding(100, width), nn.Linear(width, 9)
        self.lstm = nn.LSTM(width, width, batch_first=True, bidirectional=True)
        self.gru = nn.GRU(2 * width, width, batch_first=True)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.head(self.gru(self.lstm(self.words(ids))[0])[0]).log_softmax(-1)


class Detector(nn.Module):
    """A box for each cell of a grid, then a threshold, suppression, and features of the boxes that remain."""

    def __init__(self, width: int = 16) -> None:
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, width, 4, 4), nn.SiLU(), nn.MaxPool2d(3, 2, 1))
        self.head = nn.Conv2d(width, 5, 3, padding=1)

    def forward(self, image: torch.Tensor) -> tuple[torch.Tensor, ...]:
        features = self.body(image)
        cells = self.head(features)[0].flatten(1).T
        grid = torch.meshgrid(torch.arange(features.shape[2]), torch.arange(features.shape[3]), indexing="ij")
        centres, reach = 8 * (torch.stack(grid[::-1], -1).reshape(-1, 2) + cells[:, :2]), 10 * cells[:, 2:4].exp()
        boxes, scores = torch.cat([centres - reach, centres + reach], 1), cells[:, 4].sigmoid()
        is_likely = scores > scores.mean()
        boxes, scores = boxes[is_likely], scores[is_likely]
        kept = torchvision.ops.nms(boxes, scores, 0.3)
        regions = functional.pad(boxes[kept], (1, 0))
        return boxes[kept], scores[kept], torchvision.ops.roi_align(features, regions, 2, 1 / 8, 2, aligned=True)


class Segmenter(nn.Module):
    """Dilated and grouped convolutions, a channel shuffle, and three ways of growing a picture."""

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.stem = nn.Sequential(
            nn.ReflectionPad2d(1), nn.Conv2d(3, width, 3, 2), nn.InstanceNorm2d(width), nn.PReLU()
        )
        self.dilated = nn.Conv2d(width, width, 3, 2, padding=2, dilation=2, groups=2)
        self.grow = nn.Sequential(nn.ConvTranspose2d(width, width, 4, 2, 1), nn.Hardswish(), nn.PixelShuffle(2))
        self.head = nn.Conv2d(width + width // 4, 5, 1)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        early = self.stem(image)
        x = self.dilated(early)
        batch, channels, height, width = x.shape
        x = self.grow(x.view(batch, 2, channels // 2, height, width).transpose(1, 2).reshape(x.shape))
        return self.head(torch.cat([x, functional.interpolate(early, x.shape[2:], mode="bilinear")], 1)).softmax(1)
