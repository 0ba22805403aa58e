"""Jagged nested tensors in `scaled_dot_product_attention`."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.nested import nested_tensor_from_jagged
from torch.utils._python_dispatch import TorchDispatchMode

import hipattn

sdpa = hipattn.scaled_dot_product_attention
QUERIES, KEYS = (0, 5, 5, 7, 40), (0, 2, 6, 15, 35)


def offsets_of(starts, device):
    return torch.tensor(starts, device=device)


def jagged(values, offsets):
    return nested_tensor_from_jagged(values, offsets).transpose(1, 2)


def make_values(backend, key_heads=4):
    sizes = [(QUERIES[-1], 4, 64), (KEYS[-1], key_heads, 64), (KEYS[-1], key_heads, 40)]
    return [backend.randn(*size).requires_grad_() for size in sizes]


def attend_jagged(q, k, v, offsets_q, offsets_k, **options):
    out = sdpa(jagged(q, offsets_q), jagged(k, offsets_k), jagged(v, offsets_k), **options)
    return out.transpose(1, 2).values()


def attend_each(q, k, v, **options):
    parts = [
        (q[slice(*rows)], k[slice(*keys)], v[slice(*keys)])
        for rows, keys in zip(itertools.pairwise(QUERIES), itertools.pairwise(KEYS), strict=True)
    ]
    outs = [
        F.scaled_dot_product_attention(*(x.transpose(0, 1).double() for x in qkv), **options) for qkv in parts
    ]
    return torch.cat(outs, 1).transpose(0, 1).float()


def with_gradients(out, leaves):
    return out, torch.autograd.grad(out.sin().sum(), leaves)


@pytest.mark.parametrize(
    ("key_heads", "options"),
    [(4, {}), (4, {"is_causal": True, "scale": 0.1}), (2, {"enable_gqa": True, "is_causal": True}), (1, {})],
    ids=str,
)
def test_each_sequence_is_as_if_alone(one_of_each, key_heads, options):
    values = make_values(one_of_each, key_heads)
    offsets = [offsets_of(each, one_of_each.device) for each in (QUERIES, KEYS)]
    torch.testing.assert_close(
        with_gradients(attend_jagged(*values, *offsets, **options), values),
        with_gradients(attend_each(*values, **options), values),
    )


@pytest.mark.parametrize("size", [64, 128])
def test_causal_sequences_in_half_precision(gpu, size):
    """Long enough for Hopper's own kernels."""
    starts = [(0, 700, 1000, 3000), (0, 300, 1400, 3500)]
    q, k, v = (
        gpu.randn(each[-1], 16, size, dtype=torch.float16).requires_grad_() for each in (*starts, starts[1])
    )
    out = attend_jagged(q, k, v, *(offsets_of(each, gpu.device) for each in starts), is_causal=True)
    alone = [
        sdpa(
            *(x.transpose(0, 1) for x in (q[slice(*rows)], k[slice(*keys)], v[slice(*keys)])), is_causal=True
        )
        for rows, keys in zip(*map(itertools.pairwise, starts), strict=True)
    ]
    expected = with_gradients(torch.cat(alone, 1).transpose(0, 1), (q, k, v))
    torch.testing.assert_close(with_gradients(out, (q, k, v)), expected, rtol=1e-2, atol=1e-2)


def test_the_result_has_the_querys_ragged_size(one_of_each):
    x = torch.nested.nested_tensor([one_of_each.randn(length, 8) for length in (3, 5)], layout=torch.jagged)
    for query in (x, x.unflatten(-1, (2, 4)).transpose(1, 2)):
        out = sdpa(query, query, query)
        assert out.shape == query.shape
        for result, alone in zip((out + query).unbind(), query.unbind(), strict=True):
            torch.testing.assert_close(result, F.scaled_dot_product_attention(alone, alone, alone) + alone)


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("backend", ["gfx942", "gpu"], indirect=True)
def test_compiles_whole(backend):
    values = make_values(backend)
    offsets_q, offsets_k = (offsets_of(each, backend.device) for each in (QUERIES, KEYS))
    expected = with_gradients(attend_each(*values, is_causal=True), values)
    compiler = torch.compile(backend="aot_eager", fullgraph=True)
    nested = map(jagged, values, (offsets_q, offsets_k, offsets_k.clone()))
    given_nested = compiler(sdpa)(*nested, is_causal=True).transpose(1, 2).values()
    made_inside = compiler(attend_jagged)(*values, offsets_q, offsets_k, is_causal=True)
    for out in (given_nested, made_inside):
        torch.testing.assert_close(with_gradients(out, values), expected)


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.calls[func] = args, result
        return result


def test_values_are_used_in_place(one_of_each):
    values = [x.detach() for x in make_values(one_of_each)]
    nested = list(
        map(jagged, values, (offsets_of(each, one_of_each.device) for each in (QUERIES, KEYS, KEYS)))
    )
    with Calls() as mode:
        out = sdpa(*nested)
    arguments, results = mode.calls[torch.ops.hipattn._flash_attn.default]
    assert [x.data_ptr() for x in (*arguments[:3], results[0])] == [
        x.data_ptr() for x in (*values, out.values())
    ]
    assert torch.ops.aten._local_scalar_dense.default not in mode.calls


def test_neither_pass_waits_for_the_gpu(gpu):
    values, offsets = make_values(gpu), [offsets_of(each, gpu.device) for each in (QUERIES, KEYS)]
    torch.cuda.set_sync_debug_mode("error")
    try:
        out, _ = with_gradients(attend_jagged(*values, *offsets), values)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(out, attend_each(*values))


def test_keys_and_values_of_unequal_lengths_give_nan(one_of_each):
    values = make_values(one_of_each)
    starts = (QUERIES, KEYS, (0, 2, 6, 16, 35))
    out = sdpa(*map(jagged, values, (offsets_of(each, one_of_each.device) for each in starts)))
    assert all(sequence.isnan().all() for sequence in out.unbind()[2:])


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_what_cannot_be_packed_is_named():
    values, offsets = torch.randn(9, 2, 8), torch.tensor([0, 4, 9])
    x = jagged(values, offsets)
    holed = nested_tensor_from_jagged(values, offsets, torch.tensor([3, 4])).transpose(1, 2)
    strided = torch.nested.nested_tensor([values])
    for arguments, message in [
        ((x, holed, holed), r"key .* may have holes: call .contiguous\(\)"),
        ((x, x, values), "value must have the layout torch.jagged"),
        ((strided, strided, strided), "query must have the layout torch.jagged"),
        ((x.transpose(1, 2), x, x), r"query must be \[batch, heads, ragged length"),
        ((x, jagged(values, offsets[::2]), x), "key must have the query's 2 sequences"),
        ((x, x, x, torch.ones(9, 9)), "attn_mask must be None"),
        ((torch.randn(2, 2, 4, 8), x, x), "k must be a strided tensor, but is nested"),
    ]:
        with pytest.raises(ValueError, match=message):
            sdpa(*arguments)
    filled = holed.transpose(1, 2).contiguous().transpose(1, 2)
    for result, alone in zip(sdpa(filled, filled, filled).unbind(), holed.unbind(), strict=True):
        torch.testing.assert_close(result, F.scaled_dot_product_attention(alone, alone, alone))
