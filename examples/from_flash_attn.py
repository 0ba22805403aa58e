"""Causal attention over a padded batch, as it is written for flash-attn. Only the imports differ."""

import torch

from hipattn import flash_attn_varlen_qkvpacked_func  # was: from flash_attn import ...
from hipattn.bert_padding import pad_input, unpad_input  # was: from flash_attn.bert_padding import ...

device = "cuda" if torch.cuda.is_available() else "cpu"
batch, length = 2, 100
qkv = torch.randn(batch, length, 3, 4, 64, dtype=torch.float16, device=device, requires_grad=True)
mask = torch.arange(length, device=device) < torch.tensor([[100], [37]], device=device)

tokens, indices, cu_seqlens, max_seqlen, _ = unpad_input(qkv, mask)
out = flash_attn_varlen_qkvpacked_func(tokens, cu_seqlens, max_seqlen, dropout_p=0.1, causal=True)
out = pad_input(out, indices, batch, length)
out.sum().backward()

print(f"{len(tokens)} tokens gave an output of shape {list(out.shape)}")
