"""The results and gradients of `sparse_attention`."""

from dataclasses import replace

import pytest
import torch

import hipattn
from tests.contracts.properties.case import Inaccurate
from tests.contracts.properties.samples import with_values
from tests.ops.indexer.helpers import assert_same
from tests.ops.sparse import oracle
from tests.ops.sparse.helpers import BF16, F16, F32, LATENT, TRAINED, every_type, sparse_case, tensors_of

pytestmark = pytest.mark.two_targets


def test_the_oracle_is_torchs_attention_with_the_log_of_each_keys_count_as_a_mask():
    q, k, v = (torch.randn(2, *size).double() for size in ((5, 4, 8), (7, 2, 8), (7, 2, 3)))
    indices = torch.randint(-1, 7, (2, 5, 9))
    mask = (indices[..., None] == torch.arange(7)).sum(2).double().log()[:, None]
    heads_first = (x.transpose(1, 2) for x in (q, k, v))
    expected = torch.nn.functional.scaled_dot_product_attention(*heads_first, mask, enable_gqa=True)
    torch.testing.assert_close(oracle.attend(q, k, v, indices)["out"], expected.transpose(1, 2))


def test_float64_gradients_are_the_finite_differences():
    def attend(q, k, v, sinks):
        return hipattn.sparse_attention(q, k, v, indices, scale=0.7, sinks=sinks, return_lse=True)

    indices = torch.tensor([[[0, 2, 2], [-1, -1, -1], [-5, 1, 0]]], dtype=torch.int32)
    sizes = (1, 3, 4, 3), (1, 4, 2, 3), (1, 4, 2, 2), (4,)
    assert torch.autograd.gradcheck(attend, [torch.randn(x).double().requires_grad_() for x in sizes])


@pytest.mark.core
@every_type
@pytest.mark.parametrize("group", [5, 67])
def test_a_latent_layer(backend, dtype, group):
    sizes = {"batch": 1, "group": group, "topk": 70, **LATENT}
    sparse_case(backend, dtype=dtype, **sizes, **TRAINED, shares_values=True, sinks=F32).check()


@every_type
@pytest.mark.parametrize("sizes", [(192, 128), (193, 8), (8, 129), (256, 256), (575, 511)], ids=str)
def test_values_of_their_own_and_several_key_heads(backend, dtype, sizes):
    fields = {"size": sizes[0], "value_size": sizes[1], "batch": 1, "key_heads": 3, "tokens": 2}
    sparse_case(backend, dtype=dtype, **fields, **TRAINED, sinks=dtype).check()


@pytest.mark.parametrize("group", [0, 1, 16, 17, 33, 64, 129])
def test_any_number_of_heads(one_of_each, group):
    sparse_case(one_of_each, group=group, size=200, batch=1, tokens=2, topk=20, **TRAINED, sinks=F32).check()


@pytest.mark.parametrize("group", [32, 40, 64])
@pytest.mark.parametrize(
    ("size", "value_size", "shares_values"),
    [(392, 136, True), (392, 136, False), (72, 264, False), (0, 136, False)],
)
def test_keys_and_values_end_in_different_tiles_of_columns(
    kernel_backend, group, size, value_size, shares_values
):
    sizes = {"batch": 1, "tokens": 1, "key_heads": 2, "topk": 140, "size": size, "value_size": value_size}
    sparse_case(kernel_backend, group=group, **sizes, shares_values=shares_values, **TRAINED).check()


@pytest.mark.parametrize("topk", [0, 1, 31, 32, 33, 257, 600])
def test_any_length_of_the_lists(one_of_each, topk):
    sparse_case(one_of_each, topk=topk, keys=300, batch=1, compute_units=1, **TRAINED, sinks=F32).check()


def test_more_tokens_than_a_wavefront_share_each_key(one_of_each):
    sparse_case(one_of_each, batch=1, tokens=70, keys=5, topk=4, **TRAINED, sinks=F32).check()


@pytest.mark.core
@pytest.mark.parametrize("out_of_range", [False, True])
def test_split_lists(kernel_backend, out_of_range):
    gradients = {} if out_of_range else TRAINED
    case = sparse_case(kernel_backend, topk=400, keys=500, sinks=F32, out_of_range=out_of_range, **gradients)
    tensors = tensors_of(case)
    assert hipattn.explain(case.forward, tensors).tiles["key_splits"] > 1
    assert (tensors["indices"] >= 500).any() == out_of_range
    case.check()


@pytest.mark.parametrize("size", [40, 576])
def test_a_view_of_k_and_a_copy_of_it_give_the_same_bits(backend, size):
    case = sparse_case(backend, size=size, value_size=min(size - 8, 512), batch=1, sinks=F32, **TRAINED)
    apart = tensors_of(case)
    apart["v"] = apart["k"][..., : case.value_size].clone()
    shared = {**apart, "v": apart["k"][..., : case.value_size]}
    assert_same(case.run(shared), case.run(apart))
    if backend.name != "cpu":
        reads = [hipattn.explain(case.forward, x).tiles["reads_each_row_once"] for x in (shared, apart)]
        assert reads == [1, 0]


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[..., 8:32],
        lambda x: x[..., :48:2],
        lambda x: x,
        lambda x: x[:1, ..., :24].expand(2, -1, -1, -1),
    ],
    ids=["later columns", "every other column", "more columns", "one sequence"],
)
def test_other_views_of_ks_memory_are_read_as_themselves(one_of_each, view):
    case, memory = sparse_case(one_of_each), one_of_each.randn(2, 50, 1, 48, dtype=BF16)
    tensors = {**tensors_of(case), "k": memory[..., :40], "v": view(memory)}
    assert_same(case.run(tensors), case.run({**tensors, "v": tensors["v"].clone()}))


def test_a_key_counts_each_time_that_it_is_listed(one_of_each):
    """With q at 0 the weights are equal, and every value here is exact."""
    with one_of_each.device:
        q, v = torch.zeros(1, 1, 1, 8, dtype=BF16), torch.eye(8, dtype=BF16)[None, :, None].requires_grad_()
        indices = torch.tensor([[[-1, 5, 2, -7, 5, 5, -1]]], dtype=torch.int32)
        expected = torch.tensor([0, 0, 0.25, 0, 0, 0.75, 0, 0], dtype=BF16)
    out, lse = hipattn.sparse_attention(q, v.detach(), v, indices, return_lse=True)
    assert_same(out.flatten(), expected)
    torch.testing.assert_close(lse.exp(), torch.full_like(lse, 4))
    assert_same(torch.autograd.grad(out.sum(), v)[0][0, :, 0], expected[:, None].expand(8, 8))


@pytest.mark.parametrize("sinks", [None, F32])
@pytest.mark.parametrize("topk", [37, 300])
def test_a_token_without_keys(one_of_each, sinks, topk):
    case = sparse_case(one_of_each, topk=topk, sinks=sinks, **TRAINED)
    tensors = tensors_of(case)
    tensors["indices"].fill_(-1)
    results = case.run(tensors)
    lse = results.pop("lse")
    assert_same(lse, tensors["sinks"][:, None].expand_as(lse) if sinks else torch.full_like(lse, -torch.inf))
    if sinks:
        torch.testing.assert_close(results.pop("dsinks"), tensors["grad_lse"].sum((0, 2)))
    assert not any(x.any() for x in results.values())


@pytest.mark.parametrize("has_other_keys", [True, False])
def test_an_index_past_the_keys_spoils_only_its_token_and_the_keys_that_it_lists(one_of_each, has_other_keys):
    case = sparse_case(one_of_each, topk=5, **TRAINED)
    tensors = tensors_of(case)
    tensors["indices"][1, 2] = -1
    expected, others = case.run(tensors), [4, 9] if has_other_keys else []
    tensors["indices"][1, 2, : 1 + len(others)] = torch.tensor([*others, case.keys])
    expected["out"][1, 2] = expected["dq"][1, 2] = expected["lse"][1, :, 2] = torch.nan
    expected["dk"][1, others] = expected["dv"][1, others] = torch.nan
    assert_same(case.run(tensors), expected)


@pytest.mark.parametrize("topk", [37, 300])
def test_infinite_sinks(one_of_each, topk):
    """-inf is no sink, and +inf takes all of the weight."""
    case = sparse_case(one_of_each, group=1, topk=topk, sinks=F32, **TRAINED)
    tensors = tensors_of(case)
    tensors["indices"][0, 0] = -1
    without = case.run({name: x for name, x in tensors.items() if name != "sinks"})
    tensors["sinks"].fill_(-torch.inf)
    assert_same(case.run(tensors), {**without, "dsinks": torch.zeros_like(tensors["sinks"])})
    tensors["sinks"].fill_(torch.inf)
    results = case.run(tensors)
    assert (results.pop("lse") == torch.inf).all()
    torch.testing.assert_close(results.pop("dsinks"), tensors["grad_lse"].sum((0, 2)))
    assert not any(x.any() for x in results.values())


def test_sinks_of_large_finite_values(one_of_each):
    def spread_out(tensors):
        tensors["sinks"].copy_(torch.tensor([1e9, -1e9, 3e38, -3e38]))

    with_values(sparse_case(one_of_each, group=4, sinks=F32, wanted=TRAINED["wanted"]), spread_out).check()


@pytest.mark.parametrize("topk", [37, 300])
@pytest.mark.parametrize("repeats_keys", [False, True])
@pytest.mark.parametrize(
    ("dtype", "spread"),
    [
        (BF16, 4),
        (BF16, 2**15),
        (BF16, 2**50),
        pytest.param(F16, 2**9, marks=pytest.mark.exhaustive),
        pytest.param(F32, 2**15, marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_sharp_softmaxes_and_huge_logits(one_of_each, dtype, spread, repeats_keys, topk):
    """16-bit torch ops can't tell huge logits apart, and so would allow any error."""
    wanted = ("v",) if repeats_keys and spread > 4 else ("q", "k", "v")  # see the next test
    options = {"baseline_in_float32": spread > 4, "repeats_keys": repeats_keys, "wanted": wanted}
    sparse_case(one_of_each, dtype=dtype, spread=spread, topk=topk, batch=1, **options).check()


@pytest.mark.xfail(raises=Inaccurate, strict=True, reason="huge keys magnify the rounding of dP - dO . O")
@pytest.mark.parametrize("backend", ["gfx942"], indirect=True)
def test_gradients_where_a_repeated_key_holds_a_row_of_huge_logits(backend):
    sizes = {"batch": 1, "tokens": 8, "keys": 1, "topk": 2, "is_ragged": False, **LATENT}
    sparse_case(backend, **sizes, spread=2**15, baseline_in_float32=True, wanted=("q", "k")).check()


@pytest.mark.parametrize("name", TRAINED["wanted"])
def test_each_gradient_alone_has_the_bits_that_it_has_with_the_others(one_of_each, name):
    case = sparse_case(one_of_each, sinks=F32, **TRAINED)
    tensors = tensors_of(case)
    assert_same(replace(case, wanted=(name,)).run(tensors)[f"d{name}"], case.run(tensors)[f"d{name}"])


def test_small_float16_terms_of_dv_add_up(one_of_each):
    """Each token gives each key a quarter of the least float16."""
    q, k, v = (torch.zeros(1, 32, 1, 64, dtype=F16, device=one_of_each.device) for _ in range(3))
    indices = torch.arange(32, dtype=torch.int32, device=q.device).expand(1, 32, 32)
    out = hipattn.sparse_attention(q, k, v.requires_grad_(), indices)
    (grad_v,) = torch.autograd.grad(out, v, torch.full_like(out, 2**-21))
    assert torch.equal(grad_v, torch.full_like(v, 2**-21))


def test_a_gradient_of_lse_alone(one_of_each):
    sparse_case(one_of_each, sinks=F32, wanted=TRAINED["wanted"], incoming=("lse",)).check()


@every_type
def test_a_models_sizes_are_accurate_and_rerun_bit_for_bit(gpu, dtype):
    sizes = {"batch": 1, "tokens": 150, "keys": 3000, "group": 64, "topk": 700, **LATENT}
    sparse_case(
        gpu, dtype=dtype, **sizes, **TRAINED, shares_values=True, sinks=F32, repeats_dense=True
    ).check()


def backward_workspace(attend, k):
    plan = hipattn.explain(lambda: torch.autograd.grad(attend(k).sum(), k))
    return plan.later_calls[0].workspace_bytes


@pytest.mark.parametrize("values_of", [lambda k: k, lambda k: k[..., :24]], ids=["k itself", "a slice"])
def test_values_within_the_keys_share_their_terms(kernel_backend, values_of):
    q, k, indices = (tensors_of(sparse_case(kernel_backend))[name] for name in ("q", "k", "indices"))
    joint, apart = (
        backward_workspace(
            lambda k, keep=keep: hipattn.sparse_attention(q, k, keep(values_of(k)), indices),
            k.requires_grad_(),
        )
        for keep in (lambda v: v, lambda v: v.view(v.shape))
    )
    assert joint < apart


def by_hook(register):
    def watch(out, k, v):
        seen = []
        register(v, seen.append)
        return *torch.autograd.grad(out, k), seen[0]

    return watch


def by_retaining(out, k, v):
    v.retain_grad()
    out.backward()
    return k.grad, v.grad


def by_inputs(out, k, v):
    out.backward(inputs=[k, v])
    return k.grad, v.grad


WATCHERS = {
    "grad": lambda out, k, v: torch.autograd.grad(out, [k, v]),
    "inputs": by_inputs,
    "retain_grad": by_retaining,
    "hook": by_hook(lambda v, note: v.register_hook(note)),
    "node's prehook": by_hook(lambda v, note: v.grad_fn.register_prehook(lambda grads: note(grads[0]))),
    "node's hook": by_hook(lambda v, note: v.grad_fn.register_hook(lambda _, grads: note(grads[0]))),
}


@pytest.mark.parametrize("watch", WATCHERS)
def test_a_slice_of_the_keys_has_its_own_gradient_for_whoever_looks(one_of_each, watch):
    q, k, indices = (tensors_of(sparse_case(one_of_each))[name] for name in ("q", "k", "indices"))

    def gradients(values_of):
        keys = k.clone().requires_grad_()
        v = values_of(keys)
        return WATCHERS[watch](hipattn.sparse_attention(q, keys, v, indices).sum(), keys, v)

    assert_same(gradients(lambda keys: keys[..., :24]), gradients(lambda keys: keys[..., :24].clone()))


@pytest.mark.parametrize(
    "operands_of",
    [
        lambda x: (x, x[..., 2:]),
        lambda x: (x, x[..., ::2]),
        lambda x: (x.detach(), x[..., :3]),
        lambda x: (x, x.detach()[..., :3]),
        lambda x: (x[..., :6], x[..., :3]),
        lambda x: (x[..., :1].expand_as(x),) * 2,
        lambda x: (x, x[..., :3]),
    ],
)
def test_any_view_of_the_keys_gives_the_gradient_of_a_copy(operands_of):
    q, x = torch.randn(1, 3, 2, 6).double(), torch.randn(1, 5, 1, 6).double().requires_grad_()
    indices = torch.randint(5, (1, 3, 4), dtype=torch.int32)

    def gradient(keep):
        k, v = operands_of(x)
        return torch.autograd.grad(hipattn.sparse_attention(q, k, keep(v), indices).square().sum(), x)

    torch.testing.assert_close(gradient(lambda v: v), gradient(torch.clone))
