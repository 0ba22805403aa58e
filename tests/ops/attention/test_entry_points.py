"""The public functions, which code written for flash-attn 2.8 or torch's SDPA can call unchanged."""

import inspect
import itertools
import re

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.utils._python_dispatch import TorchDispatchMode

import hipattn
from hipattn import bert_padding, flash_attn_func, flash_attn_interface
from hipattn import scaled_dot_product_attention as sdpa
from hipattn._testing import accuracy
from tests.ops.attention.helpers import assert_accurate, assert_same_bits, flash_attn, make_qkv


@pytest.mark.core
def test_flash_attn_func_passes_every_option(one_of_each):
    q, k, v = make_qkv(one_of_each)
    slopes, sinks = one_of_each.randn(2).abs(), one_of_each.randn(2)
    expected = flash_attn(
        q, k, v, scale=0.3, window_left=9, window_right=4, softcap=2.0, alibi_slopes=slopes, sinks=sinks
    )
    arguments = (q, k, v, 0.0, 0.3, False, (9, 4), 2.0, slopes, True)
    assert_same_bits(flash_attn_func(*arguments, sinks=sinks), expected[0])
    assert_same_bits(flash_attn_func(*arguments, sinks=sinks, return_lse=True), expected)
    assert_same_bits(flash_attn_func(*arguments, True, sinks=sinks), (*expected, None))


@pytest.mark.parametrize(("causal", "window"), [(False, (128, 0)), (True, (128, 7))])
def test_a_window_aligns_bottom_right(one_of_each, causal, window):
    q, k, v = make_qkv(one_of_each, 1, 256)
    assert_accurate(flash_attn_func(q, k, v, causal=causal, window_size=window), q, k[:, 127:], v[:, 127:])


def test_flash_attn_func_refuses_what_it_cannot_do():
    q = torch.randn(1, 2, 3, 4)
    for window in ((1, 2, 3), 128, None):
        with pytest.raises(ValueError, match=f"^window_size must be .*, but is {re.escape(str(window))}$"):
            flash_attn_func(q, q, q, window_size=window)
    with pytest.raises(ValueError, match="return_lse and return_attn_probs"):
        flash_attn_func(q, q, q, return_lse=True, return_attn_probs=True)


def assert_matches_torch(query, key, value, mask=None, **options):
    out = sdpa(query, key, value, mask, **options)
    wide_mask = mask if mask is None or mask.dtype == torch.bool else mask.double()
    with sdpa_kernel(SDPBackend.MATH):
        expected = F.scaled_dot_product_attention(
            query.double(), key.double(), value.double(), wide_mask, **options
        )
    assert out.dtype == query.dtype
    # These tests are about which elements meet. A mistake there is of the order of the values.
    assert accuracy.largest_error(out, expected) < 4e-3


# The dimensions before the last two, of query, key, value and the mask.
LEADING = [
    ((), (), (), ()),
    ((3,), (3,), (3,), (3,)),
    ((2, 3), (2, 3), (2, 3), (2, 1)),
    ((2, 3), (2, 1), (2, 1), (3,)),
    ((2, 3), (1, 3), (2, 1), ()),
    ((1, 1), (2, 3), (2, 3), (2, 3)),
    ((2, 3), (), (3,), (1, 3)),
    ((3,), (2, 1), (), ()),
    ((2, 3, 2), (2, 3, 2), (2, 3, 2), (2, 3, 2)),
    ((2, 3, 2), (2, 1, 2), (1, 3, 1), (3, 1)),
    ((2, 1, 3, 2, 2), (2, 2, 3, 2, 1), (3, 2, 2), (2, 1, 1, 1, 2)),
    ((2, 0, 2), (2, 1, 2), (2, 1, 2), ()),
]


@pytest.mark.parametrize("leading", LEADING, ids=str)
def test_sdpa_broadcasts_as_torch_does(one_of_each, leading):
    last = [(5, 64), (9, 64), (9, 40), (5, 9)]
    query, key, value, mask = (
        one_of_each.randn(*first, *rest, dtype=torch.float16)
        for first, rest in zip(leading, last, strict=True)
    )
    assert_matches_torch(query, key, value, is_causal=True, scale=0.1)
    assert_matches_torch(query, key, value, mask)
    assert_matches_torch(query, key, value, mask > 0.5)


@pytest.mark.parametrize("batch", [(), (2,), (2, 3)], ids=str)
@pytest.mark.parametrize(("key_heads", "value_heads"), [(3, 3), (1, 3), (6, 1), (2, 3), (6, 3)])
def test_sdpa_groups_heads_as_torch_does(one_of_each, batch, key_heads, value_heads):
    query, key, value = (
        one_of_each.randn(*batch, heads, 7, 64, dtype=torch.float16) for heads in (12, key_heads, value_heads)
    )
    assert_matches_torch(query, key, value, one_of_each.randn(12, 7, 7) > -1, enable_gqa=True)


@pytest.mark.parametrize(("bias", "diagonal"), [(causal_upper_left, 0), (causal_lower_right, 4)])
@pytest.mark.parametrize("value_heads", [2, 3])
def test_sdpa_takes_torchs_causal_bias(one_of_each, bias, diagonal, value_heads):
    q, k, v = (one_of_each.randn(1, *size, 16) for size in ((6, 3), (2, 7), (value_heads, 7)))
    visible = torch.ones(3, 7, dtype=torch.bool, device=q.device).tril(diagonal)
    expected = F.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)
    torch.testing.assert_close(sdpa(q, k, v, bias(3, 7), enable_gqa=True), expected)


@pytest.mark.parametrize("order", list(itertools.permutations(range(4))), ids=str)
def test_sdpa_writes_in_the_order_of_the_query(one_of_each, order):
    dense = [one_of_each.randn(2, 3, 5, 64, dtype=torch.float16) for _ in range(3)]
    query = torch.empty_permuted(dense[0].shape, order, dtype=torch.float16, device=one_of_each.device)
    out = sdpa(query.copy_(dense[0]), *dense[1:])
    assert out.permute(*(dim for dim in order if dim != 3), 3).is_contiguous()
    assert_same_bits(out, sdpa(*dense))


@pytest.mark.parametrize("dim", range(3))
def test_sdpa_of_an_expanded_query_is_contiguous(dim):
    key = torch.randn(2, 3, 5, 8)
    assert sdpa(key.narrow(dim, 0, 1).expand_as(key), key, key).is_contiguous()


class OpsCalled(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.ops.append(func)
        return func(*args, **(kwargs or {}))


def test_sdpa_copies_nothing_when_batch_dimensions_do_not_merge(one_of_each):
    query = one_of_each.randn(3, 2, 2, 1, 64, dtype=torch.float16).transpose(0, 1)
    key = one_of_each.randn(2, 1, 1, 3000, 64, dtype=torch.float16)
    with OpsCalled() as called:
        out = sdpa(query, key, key)
    assert [op for op in called.ops if not op.is_view] == [torch.ops.hipattn._flash_attn.default]
    assert out.transpose(0, 1).is_contiguous()
    dense_key = key.expand(2, 3, 1, -1, -1).contiguous()
    assert_same_bits(out, sdpa(query.contiguous(), dense_key, dense_key))


def test_slices_of_a_batch_take_the_kernel_of_the_whole(kernel_backend):
    """Tiles of another size would give other bits. Some number of heads fills the device only when whole."""
    kernels = set()
    for heads in (2**power for power in range(8)):
        query = torch.empty(3, 3, heads, 256, 128, dtype=torch.float16, device=kernel_backend.device)
        sliced, whole = (hipattn.explain(sdpa, x, x, x) for x in (query.transpose(0, 1), query))
        assert (sliced.kernel, sliced.tiles) == (whole.kernel, whole.tiles)
        kernels.add(whole.kernel)
    assert len(kernels) > 1 or whole.path == "scalar"


@pytest.mark.parametrize("batch", [(0, 2), (2, 0), (2, 0, 3)])
def test_sdpa_with_an_empty_batch_dimension(one_of_each, batch):
    query = one_of_each.randn(*batch, 2, 4, 64, dtype=torch.float16).requires_grad_()
    mask = one_of_each.randn(4, 4).requires_grad_()
    out = sdpa(query, query, query, mask)
    out.sum().backward()
    assert out.shape == query.grad.shape == query.shape
    assert_same_bits(mask.grad, torch.zeros_like(mask))


def test_the_profiler_shows_the_public_op():
    q = torch.randn(1, 2, 3, 4)
    with torch.autograd.profiler.profile() as profile:
        hipattn.scaled_dot_product_attention(q, q, q)
    assert "hipattn::flash_attn" in {event.name for event in profile.function_events}


@pytest.mark.parametrize(
    ("key_shape", "options", "message"),
    [
        ((8,), {}, "at least 2 dimensions"),
        ((3, 4, 5, 8), {}, r"batch dimensions that broadcast, but have the shapes \[2, 4, 5, 8\], \[3, 4"),
        ((2, 2, 5, 8), {}, "unless enable_gqa is set"),
        ((2, 3, 5, 8), {"enable_gqa": True}, "divide"),
        ((3, 5, 8), {"enable_gqa": True}, "divide"),
        ((2, 4, 5, 7), {}, "head size"),
        ((2, 4, 5, 8), {"attn_mask": torch.ones(1, 2, 4, 5, 5)}, "mask must broadcast"),
        ((4, 5, 8), {"attn_mask": torch.ones(1, 2, 4, 5, 5)}, "attn_mask may have at most 4 dimensions"),
        ((2, 4, 5, 8), {"attn_mask": causal_lower_right(5, 6)}, "must be for 5 queries and 5 keys"),
        ((2, 4, 5, 8), {"attn_mask": causal_upper_left(5, 5), "is_causal": True}, "is_causal must be False"),
    ],
)
def test_sdpa_refuses_bad_shapes(key_shape, options, message):
    with pytest.raises(ValueError, match=message):
        sdpa(torch.ones(2, 4, 5, 8), torch.ones(key_shape), torch.ones(key_shape), **options)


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
    "flash_attn_varlen_func": (
        "q k v cu_seqlens_q",
        dict.fromkeys(LENGTHS.split()[1:]) | OPTIONS | {"block_table": None},
    ),
    "flash_attn_varlen_kvpacked_func": (f"q kv {LENGTHS}", OPTIONS),
    "flash_attn_varlen_qkvpacked_func": ("qkv cu_seqlens max_seqlen", OPTIONS),
    "flash_attn_with_kvcache": ("q k_cache v_cache", CACHE_OPTIONS),
}


@pytest.mark.core
@pytest.mark.parametrize("name", SIGNATURES)
def test_the_signature_is_flash_attns(name):
    function = getattr(hipattn, name)
    assert getattr(flash_attn_interface, name) is function
    required, defaults = SIGNATURES[name]
    parameters = inspect.signature(function).parameters.values()
    positional = [(each.name, each.default) for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    assert positional == [*((each, inspect.Parameter.empty) for each in required.split()), *defaults.items()]
    added = [(each.name, each.default) for each in parameters if each.kind is not each.POSITIONAL_OR_KEYWORD]
    serving = dict.fromkeys(("s_aux", "out", "k_descale", "v_descale"))
    own = {
        "flash_attn_varlen_func": serving | {"seqused_k": None, "num_splits": 0},
        "flash_attn_with_kvcache": serving,
    }.get(name, {} if "varlen" in name else {"block_mask": None, "block_size": None})
    assert dict(added) == {"return_lse": False, "sinks": None, **own}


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
