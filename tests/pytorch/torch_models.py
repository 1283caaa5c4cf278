"""The small example models of record_models.cpp in PyTorch. Each takes a batch and gives its loss."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn


class ResNet(torchvision.models.ResNet):
    def __init__(self) -> None:
        nn.Module.__init__(self)
        self._norm_layer, self.inplanes, self.dilation, self.groups, self.base_width = nn.BatchNorm2d, 8, 1, 1, 64
        self.conv1, self.bn1 = nn.Conv2d(1, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8)
        self.relu, self.maxpool, self.avgpool = nn.ReLU(), nn.Identity(), nn.AdaptiveAvgPool2d(1)
        for stage in range(4):
            layer = self._make_layer(torchvision.models.resnet.BasicBlock, 8 << stage, 1, 2 if stage else 1)
            self.add_module(f"layer{stage + 1}", layer)
        self.fc = nn.Linear(64, 4)

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(super().forward(images), labels)


def stage(narrow: int, wide: int) -> nn.Sequential:
    def half(channels: int) -> tuple[nn.Module, ...]:
        return nn.Conv2d(channels, wide, 3, padding=1, bias=False), nn.BatchNorm2d(wide), nn.ReLU()

    return nn.Sequential(*half(narrow), *half(wide))


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.ModuleDict({"stages": nn.ModuleList([stage(1, 8), stage(8, 16), stage(16, 32)])})
        self.decoder = nn.ModuleDict(
            {"stages": nn.ModuleList([stage(48, 16), stage(24, 8)]), "head": nn.Conv2d(8, 1, 1)}
        )

    def encode(self, x: Tensor) -> Iterator[Tensor]:
        for layer in self.encoder.stages:
            x = layer(x)
            yield x
            x = F.max_pool2d(x, 2)

    def forward(self, first: Tensor, second: Tensor, clean: Tensor) -> Tensor:
        *skips, x = [a + b for a, b in zip(list(self.encode(first)), list(self.encode(second)), strict=True)]
        for layer in self.decoder.stages:
            x = layer(torch.cat([F.interpolate(x, scale_factor=2), skips.pop()], 1))
        return F.mse_loss(self.decoder.head(x), clean)


class Dcgan(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        up = []
        for wide, narrow in ((16, 8), (8, 1)):
            up += [nn.BatchNorm2d(wide), nn.ReLU(), nn.ConvTranspose2d(wide, narrow, 4, 2, 1, bias=False)]
        down = [nn.Conv2d(1, 8, 4, 2, 1, bias=False), nn.LeakyReLU(0.2), nn.Conv2d(8, 16, 4, 2, 1, bias=False)]
        down += [nn.BatchNorm2d(16), nn.LeakyReLU(0.2), nn.Conv2d(16, 1, 4, bias=False)]
        self.generator = nn.ModuleDict({"seed": nn.Linear(8, 256, bias=False), "up": nn.Sequential(*up)})
        self.discriminator = nn.ModuleDict({"down": nn.Sequential(*down)})

    def forward(self, noise: Tensor, images: Tensor) -> Tensor:
        forged = self.generator.up(self.generator.seed(noise).unflatten(1, (4, 4, -1)).permute(0, 3, 1, 2)).tanh()
        return F.softplus(self.discriminator.down(forged)).mean() + F.softplus(-self.discriminator.down(images)).mean()


class Gpt(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.wte, self.wpe, self.ln_f = nn.Embedding(24, 64), nn.Embedding(32, 64), nn.LayerNorm(64)
        self.h = nn.ModuleList(self.block() for _ in range(2))

    @staticmethod
    def block() -> nn.ModuleDict:
        attention = nn.ModuleDict({"c_attn": nn.Linear(64, 192), "c_proj": nn.Linear(64, 64)})
        mlp = nn.ModuleDict({"c_fc": nn.Linear(64, 256), "c_proj": nn.Linear(256, 64)})
        return nn.ModuleDict({"ln_1": nn.LayerNorm(64), "attn": attention, "ln_2": nn.LayerNorm(64), "mlp": mlp})

    def forward(self, tokens: Tensor, following: Tensor) -> Tensor:
        x = self.wte(tokens) + self.wpe.weight
        for block in self.h:
            heads = block.attn.c_attn(block.ln_1(x)).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
            x = x + block.attn.c_proj(F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
            x = x + block.mlp.c_proj(F.gelu(block.mlp.c_fc(block.ln_2(x)), approximate="tanh"))
        return F.cross_entropy(F.linear(self.ln_f(x), self.wte.weight).flatten(0, 1), following.flatten())


class Seq2Seq(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.source_table, self.target_table = nn.Embedding(24, 16), nn.Embedding(24, 16)
        self.encoder, self.decoder = nn.LSTM(16, 8, bidirectional=True), nn.LSTM(16, 16)
        self.mix, self.head = nn.Linear(32, 16), nn.Linear(16, 24)

    def forward(self, source: Tensor, lengths: Tensor, previous: Tensor, target: Tensor) -> Tensor:
        packed = nn.utils.rnn.pack_padded_sequence(self.source_table(source), lengths, enforce_sorted=False)
        memory, states = self.encoder(packed)
        memory, _ = nn.utils.rnn.pad_packed_sequence(memory, batch_first=True)
        output, _ = self.decoder(self.target_table(previous), [torch.cat(list(state), 1)[None] for state in states])
        scores = torch.einsum("tbw,bsw->tbs", output, memory)
        attention = scores.masked_fill(torch.arange(memory.size(1)) >= lengths[:, None], -torch.inf).softmax(2)
        mixed = self.mix(torch.cat([output, torch.einsum("tbs,bsw->tbw", attention, memory)], 2))
        return F.cross_entropy(self.head(mixed.tanh()).flatten(0, 1), target.flatten())


MODELS = {"resnet": ResNet, "unet": UNet, "dcgan": Dcgan, "gpt2": Gpt, "seq2seq": Seq2Seq}
