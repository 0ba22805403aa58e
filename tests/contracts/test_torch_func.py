"""torch.func's transforms give what autograd gives in a loop, for every form of attention and conv1x1."""

import pytest
import torch
from torch.func import grad, jacrev, vjp, vmap

import hipattn
from tests.contracts.helpers import Model
from tests.integrations.model_helpers import assert_all_near, on_kernels
from tests.ops.attention.helpers import assert_same_bits, flash_attn, int32

pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop")

sdpa = hipattn.scaled_dot_product_attention


def packed(q, k, v):
    offsets = torch.tensor([0, 2, 5], dtype=torch.int32, device=q.device)
    return hipattn.flash_attn_varlen_func(q, k, v, offsets, offsets, 3, 3, causal=True)


def listed(q, k, sinks):
    indices = torch.arange(30, dtype=torch.int32, device=q.device).view(2, 5, 3) % 8 - 1
    out, lse = hipattn.sparse_attention(q, k, k[..., :6], indices, sinks=sinks, return_lse=True)
    return out * lse.mT[..., None]


def with_lse(q, k, v, mask, sinks):
    out, lse = flash_attn(q, k, v, mask, sinks=sinks, softcap=3.0)
    return out * lse.mT[..., None]


# Each function, and the shapes of its arguments.
FORMS = {
    "sdpa": (sdpa, [(2, 2, 5, 8), (2, 2, 7, 8), (2, 2, 7, 8)]),
    "sdpa with a bias": (sdpa, [(2, 5, 8), (1, 7, 8), (1, 7, 8), (5, 7)]),
    "sdpa with a bool mask": (
        lambda q, k, mask: sdpa(q, k, k, mask > -1),
        [(2, 2, 5, 8), (2, 2, 7, 8), (7,)],
    ),
    "qkvpacked": (hipattn.flash_attn_qkvpacked_func, [(2, 5, 3, 2, 8)]),
    "lse and sinks": (with_lse, [(2, 5, 2, 8), (2, 7, 1, 8), (2, 7, 1, 8), (5, 7), (2,)]),
    "varlen": (packed, [(5, 2, 8)] * 3),
    "sparse": (listed, [(2, 5, 2, 8), (2, 7, 1, 8), (2,)]),
    "conv1x1": (hipattn.conv1x1, [(2, 8, 3, 2), (6, 8), (6,)]),
}
every_form = pytest.mark.parametrize("form", FORMS)


def loss_of(form):
    return lambda *tensors: FORMS[form][0](*tensors).sin().sum()


def by_autograd(loss, tensors):
    leaves = [x.detach().requires_grad_() for x in tensors]
    return torch.autograd.grad(loss(*leaves), leaves, materialize_grads=True)


@every_form
def test_grad_vjp_and_jacrev(one_of_each, form):
    tensors, loss = [one_of_each.randn(*size) for size in FORMS[form][1]], loss_of(form)
    expected, everything = by_autograd(loss, tensors), tuple(range(len(tensors)))
    assert_same_bits(grad(loss, everything)(*tensors), expected)
    assert_same_bits(vjp(loss, *tensors)[1](tensors[0].new_ones(())), expected)
    rows = jacrev(lambda *tensors: loss(*tensors) * torch.arange(3, device=one_of_each.device), everything)
    torch.testing.assert_close(rows(*tensors), tuple(torch.stack([0 * x, x, 2 * x]) for x in expected))


@every_form
@pytest.mark.parametrize("mapped", ["all", "first", "last"])
def test_gradients_for_each_sample(one_of_each, form, mapped):
    sizes, loss = FORMS[form][1], loss_of(form)
    places = {"all": range(len(sizes)), "first": [0], "last": [len(sizes) - 1]}[mapped]
    dims = tuple(1 if place in places else None for place in range(len(sizes)))
    samples = [one_of_each.randn(3, *size) for size in sizes]
    samples = [x if dim else x[:1].expand_as(x) for x, dim in zip(samples, dims, strict=True)]
    given = [x.movedim(0, 1) if dim else x[0] for x, dim in zip(samples, dims, strict=True)]
    looped = [by_autograd(loss, sample) for sample in zip(*samples, strict=True)]
    torch.testing.assert_close(
        vmap(grad(loss, tuple(range(len(sizes)))), dims)(*given),
        tuple(map(torch.stack, zip(*looped, strict=True))),
    )


@pytest.mark.parametrize("form", [form for form in FORMS if form != "sparse"])  # it has no second derivative
def test_transforms_nest_with_each_other_and_with_autograd(form):
    first, *rest = [torch.randn(size, dtype=torch.float64) for size in FORMS[form][1]]

    def loss(x):
        return loss_of(form)(x, *rest)

    def penalty(x):
        return grad(loss)(x).square().sum()

    leaf = first.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(loss(leaf), leaf, create_graph=True)
    (expected,) = torch.autograd.grad(gradient.square().sum(), leaf)
    torch.testing.assert_close(grad(penalty)(first), expected)
    torch.testing.assert_close(by_autograd(penalty, [first])[0], expected)
    grid = first.expand(2, 3, *first.shape)
    torch.testing.assert_close(vmap(vmap(grad(penalty)))(grid), expected.expand_as(grid))
    torch.testing.assert_close(grad(lambda x: vmap(loss)(x).sum())(grid[0]), gradient.expand_as(grid[0]))


@pytest.mark.parametrize("backend", ["gfx942", "gpu"], indirect=True)
def test_samples_of_attention_without_options_share_their_launches(backend):
    first = hipattn.explain(vmap(grad(lambda x: sdpa(x, x, x).sum())), backend.randn(5, 2, 9, 8))
    assert [plan.op for plan in (first, *first.later_calls)] == ["flash_attn", "flash_attn_backward"]


@pytest.mark.parametrize("randomness", ["different", "same"])
def test_each_sample_has_one_dropout_mask_for_both_passes(one_of_each, randomness):
    """With the identity as v, `out` holds the kept weights, and with it as the gradient, so does v's."""
    q, identity = one_of_each.randn(8, 8), torch.eye(8, device=one_of_each.device)

    def loss(v):
        out = sdpa(q, q, v, dropout_p=0.5)
        return (out * identity).sum(), out

    gradients, outs = vmap(grad(loss, has_aux=True), randomness=randomness)(identity.expand(2, 8, 8))
    torch.testing.assert_close(gradients, outs.mT)
    assert torch.equal(*outs) == (randomness == "same")


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("form", ["sdpa", "varlen", "conv1x1"])
def test_a_compiled_transform_can_be_trained(form):
    first, *rest = [torch.randn(size) for size in FORMS[form][1]]

    def penalty(samples, *shared):
        return vmap(grad(loss_of(form)), (0, None, None))(samples, *shared).square().sum()

    compiled = torch.compile(penalty, backend="aot_eager", fullgraph=True)
    tensors = [torch.stack([first, first.cos()]), *rest]
    torch.testing.assert_close(by_autograd(compiled, tensors), by_autograd(penalty, tensors))


def test_a_missing_derivative_is_named(one_of_each):
    q, pages = one_of_each.randn(3, 2, 8), one_of_each.randn(1, 16, 2, 8)
    offsets, table = int32([0, 3], one_of_each), int32([[0]], one_of_each)
    functions = {
        "block_table has no backward": lambda q: hipattn.flash_attn_varlen_func(
            q, pages, pages, offsets, offsets, 3, 3, block_table=table
        ),
        "kvcache has no backward": lambda q: hipattn.flash_attn_with_kvcache(q[None], pages, pages),
        "FlashMLA's functions have no backward": lambda q: hipattn.flash_mla_sparse_fwd(
            q, pages[0, :, :1], table.expand(3, 1, 1), 1.0, 8
        )[0],
        "indexer has no gradient with paged": lambda q: hipattn.paged_indexer_scores(
            q[None], pages[:, :, 0], q[None, ..., 0], table, offsets[1:]
        ),
    }
    for message, function in functions.items():
        with pytest.raises(NotImplementedError, match=message):
            jacrev(function)(q)
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.hessian(lambda q: sdpa(q, q, q).sum())(q)


@on_kernels
def test_vmap_trains_as_a_loop_does(backend):
    model, x = Model().to(backend.device), backend.randn(3, 2, 8, 2, 5).requires_grad_()
    mapped, looped = (
        (out, *torch.autograd.grad(out.square().sum(), (x, model.weight)))
        for out in (torch.vmap(model)(x), torch.stack([model(entry) for entry in x]))
    )
    assert_all_near(mapped, looped)


def dense_dropout(x):
    return hipattn.flash_attn_func(x[None], x[None], x[None], dropout_p=0.5)


def packed_dropout(x):
    offsets = torch.tensor([0, len(x)], dtype=torch.int32)
    return hipattn.flash_attn_varlen_func(x, x, x, offsets, offsets, len(x), len(x), dropout_p=0.5)


@pytest.mark.parametrize("attend", [dense_dropout, packed_dropout])
@pytest.mark.parametrize("is_mapped", [True, False])
def test_vmap_draws_a_mask_for_each_entry_or_refuses(attend, is_mapped):
    twice = torch.randn(9, 2, 8).expand(2, -1, -1, -1)

    def run(randomness):
        return torch.vmap(lambda x: attend(x if is_mapped else twice[0]), randomness=randomness)(twice)

    assert not torch.equal(*run("different"))
    for randomness in ("same", "error"):
        with pytest.raises(ValueError, match=f"must be 'different', but is '{randomness}'"):
            run(randomness)
