"""Small programs that call torch's functions, for the tests of `hipattn.patch()`."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

SDPA = "scaled_dot_product_attention"


class Block(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.qkv, self.mix, self.dropout = nn.Conv2d(8, 48, 1), nn.Conv2d(16, 8, 3), dropout

    def forward(self, x):
        q, k, v = self.qkv(x).view(x.size(0), 3, 1, 16, -1).mT.contiguous().unbind(1)
        out = F.scaled_dot_product_attention(q, k, v, dropout_p=self.dropout)
        return self.mix(out.mT.reshape(x.size(0), 16, x.size(2), x.size(3)))


def block_and_input(backend, **options):
    return Block(**options).to(backend.device), backend.randn(2, 8, 4, 5)


def attend(x):
    return F.scaled_dot_product_attention(x, x, x)


def in_math_context(x):
    with sdpa_kernel(SDPBackend.MATH):
        return attend(x)


def exact_convolutions():
    return torch.backends.cudnn.flags(enabled=True, allow_tf32=False)


def encoder(backend, **options):
    layer = nn.TransformerEncoderLayer(32, 2, 16, dropout=0.0, batch_first=True, **options)
    return nn.TransformerEncoder(layer, 1, enable_nested_tensor=not options).to(
        backend.device
    ), backend.randn(2, 9, 32)
