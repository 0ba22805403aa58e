"""flash-attn 2.8's `RotaryEmbedding`. Models subclass it, so the private names are flash-attn's too."""

import torch
from torch import Tensor

from hipattn._integrations.flash_attn.rotary import (
    apply_rotary_emb,
    apply_rotary_emb_kv_,
    apply_rotary_emb_qkv_,
)

_Device = torch.device | str | None


class RotaryEmbedding(torch.nn.Module):
    """Rotates the first `dim` columns of q and k in place, by tables that grow as needed.

    With `scale_base`, scores also decay with distance, as in xPos (arXiv 2212.10554).
    """

    inv_freq: Tensor
    scale: Tensor | None
    _has_inference_tables = False

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: _Device = None,
    ) -> None:
        super().__init__()
        self.dim, self.base, self.interleaved, self.scale_base = dim, float(base), interleaved, scale_base
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        self.register_buffer("scale", None if scale_base is None else self._decays(device), persistent=False)
        self._seq_len_cached = 0
        self._cos_cached: Tensor | None = None
        self._sin_cached: Tensor | None = None
        self._cos_k_cached: Tensor | None = None
        self._sin_k_cached: Tensor | None = None

    def _shares_of_dim(self, device: _Device) -> Tensor:
        return torch.arange(0, self.dim, 2, device=device, dtype=torch.float32) / self.dim

    def _compute_inv_freq(self, device: _Device = None) -> Tensor:
        return torch.pow(self.base, self._shares_of_dim(device)).reciprocal()

    def _decays(self, device: _Device) -> Tensor:
        return (self._shares_of_dim(device) + 0.4) / 1.4

    def _update_cos_sin_cache(
        self, seqlen: int, device: _Device = None, dtype: torch.dtype | None = None
    ) -> None:
        cos = self._cos_cached
        if cos is not None and (cos.device, cos.dtype) == (device, dtype) and seqlen <= self._seq_len_cached:
            # Backward can't save a table that was made in inference mode.
            if not (self._has_inference_tables and torch.is_grad_enabled()):
                return
            seqlen = self._seq_len_cached
        # `model.half()` rounds the buffers, and an angle needs every bit.
        is_exact = self.inv_freq.dtype == torch.float32
        frequencies = self.inv_freq.to(device) if is_exact else self._compute_inv_freq(device)
        positions = torch.arange(seqlen, device=device, dtype=torch.float32)[:, None]
        angles = positions * frequencies
        tables = torch.stack((angles.cos(), angles.sin()))
        if self.scale_base is not None:
            decay = self._decays(device) ** ((positions - seqlen // 2) / self.scale_base)
            self._cos_k_cached, self._sin_k_cached = (tables / decay).to(dtype=dtype)
            tables = tables * decay
        self._cos_cached, self._sin_cached = tables.to(dtype=dtype)
        self._seq_len_cached = seqlen
        # A trace can't tell inference mode from no_grad.
        is_traced = torch.compiler.is_compiling()
        self._has_inference_tables = not torch.is_grad_enabled() if is_traced else tables.is_inference()

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """With `kv` `[B, S, 2, Hk, D]`, `qkv` is q alone. With offsets in a tensor, pass `max_seqlen`."""
        if max_seqlen is None and not isinstance(seqlen_offset, Tensor):
            max_seqlen = qkv.size(1) + seqlen_offset
        if max_seqlen is not None:
            self._update_cos_sin_cache(max_seqlen, device=qkv.device, dtype=qkv.dtype)
        cos, sin, cos_k, sin_k = self._cos_cached, self._sin_cached, self._cos_k_cached, self._sin_k_cached
        if cos is None or sin is None:
            raise ValueError(
                "seqlen_offset is a tensor, so the first call needs max_seqlen to size the tables"
            )
        if kv is None:
            return apply_rotary_emb_qkv_(
                qkv, cos, sin, cos_k, sin_k, self.interleaved, seqlen_offset, num_heads_q
            )
        q = apply_rotary_emb(qkv, cos, sin, self.interleaved, inplace=True, seqlen_offsets=seqlen_offset)
        if cos_k is not None and sin_k is not None:
            cos, sin = cos_k, sin_k
        return q, apply_rotary_emb_kv_(kv, cos, sin, self.interleaved, seqlen_offset)
