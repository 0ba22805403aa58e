"""Code written for flash-attn 2.8 runs with its import changed."""

import inspect

import pytest
import torch

import hipattn
from hipattn import bert_padding, flash_attn_interface

OPTIONS = {
    "dropout_p": 0.0,
    "softmax_scale": None,
    "causal": False,
    "window_size": (-1, -1),
    "softcap": 0.0,
    "alibi_slopes": None,
    "deterministic": False,
    "return_attn_probs": False,
}
CACHE_TENSORS = "k v rotary_cos rotary_sin cache_seqlens cache_batch_idx cache_leftpad block_table"
CACHE_OPTIONS = {
    **dict.fromkeys(CACHE_TENSORS.split()),
    **{name: OPTIONS[name] for name in ("softmax_scale", "causal", "window_size", "softcap")},
    "rotary_interleaved": True,
    "alibi_slopes": None,
    "num_splits": 0,
    "return_softmax_lse": False,
}
LENGTHS = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
SIGNATURES = {
    "flash_attn_func": ("q k v", OPTIONS),
    "flash_attn_kvpacked_func": ("q kv", OPTIONS),
    "flash_attn_qkvpacked_func": ("qkv", OPTIONS),
    "flash_attn_varlen_func": (f"q k v {LENGTHS}", OPTIONS | {"block_table": None}),
    "flash_attn_varlen_kvpacked_func": (f"q kv {LENGTHS}", OPTIONS),
    "flash_attn_varlen_qkvpacked_func": ("qkv cu_seqlens max_seqlen", OPTIONS),
    "flash_attn_with_kvcache": ("q k_cache v_cache", CACHE_OPTIONS),
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_signature(name):
    function = getattr(hipattn, name)
    assert getattr(flash_attn_interface, name) is function
    required, defaults = SIGNATURES[name]
    parameters = inspect.signature(function).parameters.values()
    positional = [(each.name, each.default) for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    assert positional == [*((each, inspect.Parameter.empty) for each in required.split()), *defaults.items()]


def test_padded_batch_through_varlen():
    qkv = torch.randn(2, 5, 3, 2, 8, requires_grad=True)
    mask = torch.tensor([[1, 1, 1, 1, 0], [0, 0, 1, 1, 1]])
    tokens, indices, offsets, longest, used = bert_padding.unpad_input(qkv, mask)
    assert (offsets.tolist(), longest, used.tolist()) == ([0, 4, 7], 4, [4, 3])
    out = bert_padding.pad_input(
        hipattn.flash_attn_varlen_qkvpacked_func(tokens, offsets, longest), indices, 2, 5
    )
    expected, _ = torch.ops.hipattn.flash_attn(*qkv.unbind(2), mask.bool()[:, None, None])
    expected = expected * mask[..., None, None]
    torch.testing.assert_close(out, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), qkv) for each in (out, expected)))


def test_unused_tokens_are_kept_but_not_counted():
    used, unused = torch.tensor([[1, 0, 0], [1, 1, 0]]), torch.tensor([[0, 1, 0], [0, 0, 0]])
    tokens, _, offsets, _, counts = bert_padding.unpad_input(torch.arange(6).view(2, 3), used, unused)
    assert (tokens.tolist(), offsets.tolist(), counts.tolist()) == ([0, 1, 3, 4], [0, 2, 4], [1, 2])
