"""Masks, padding and offsets that the caller edits, against "eager" with the same edit."""

import pytest
import torch

from tests.integrations.model_helpers import assert_all_near, assert_near, on_kernels
from tests.integrations.transformers_helpers import batch, decoders, transformers

on_cpu = pytest.mark.parametrize("backend", ["cpu"], indirect=True)
masking = transformers.masking_utils
attend = transformers.AttentionInterface()["hipattn"]


def set_data(mask):
    mask.data = mask.detach().index_fill(-1, torch.tensor([1, 2], device=mask.device), -1e4)


EDITS = {
    "item": lambda mask: mask.__setitem__((..., slice(1, 3)), -1e4),
    "method": lambda mask: mask.mul_(0).add_(torch.arange(mask.size(-1), device=mask.device)),
    "view": lambda mask: mask[..., 1:3].fill_(-1e4),
    "data": lambda mask: mask.data[..., 1:3].fill_(-1e4),
    "detach": lambda mask: mask.detach()[..., 1:3].fill_(-1e4),
    "out": lambda mask: torch.add(mask, torch.arange(mask.size(-1), device=mask.device), out=mask),
    "numpy": lambda mask: mask.numpy()[..., 1:3].fill(-1e4),
    "set data": set_data,
    "storage": lambda mask: mask.untyped_storage().fill_(0),
}


def inputs_of_attention(backend, queries):
    return backend.randn(2, 2, queries, 16), *backend.randn(2, 2, 2, 5, 16)


def mask_for(name, q, k):
    config = transformers.LlamaConfig(attn_implementation=name)
    if q.size(2) == k.size(2):
        return masking.create_causal_mask(config, q[:, 0], None, None)
    return masking.create_bidirectional_mask(
        config, q[:, 0], None, k[:, 0], allow_is_bidirectional_skip=False
    )


def attention(name, q, k, v, mask):
    if name == "hipattn":
        return attend(None, q, k, v, mask)[0]
    return ((q @ k.mT / 4 + mask).softmax(-1) @ v).transpose(1, 2)


def edited_attention(name, edit, q, k, v, mask=None):
    mask = mask_for(name, q, k) if mask is None else mask
    edit(mask)
    return attention(name, q, k, v, mask)


@on_cpu
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("queries", [1, 5])
@pytest.mark.parametrize("edit", EDITS)
def test_edit(backend, edit, queries, mode):
    with mode():
        inputs = inputs_of_attention(backend, queries)
        assert_near(*(edited_attention(name, EDITS[edit], *inputs) for name in ("hipattn", "eager")))


@pytest.mark.parametrize("backend", ["cpu", "gpu"], indirect=True)
@pytest.mark.parametrize("place", ["made inside", "made outside", "edited outside", "across a break"])
@pytest.mark.parametrize(("edit", "queries"), [("item", 1), ("data", 5), ("detach", 5)])
def test_edit_under_compile(backend, edit, queries, place, fresh_compiler):
    q, k, v = inputs_of_attention(backend, queries)
    expected = edited_attention("eager", EDITS[edit], q, k, v)
    config = transformers.LlamaConfig(attn_implementation="hipattn")

    @torch.compile(fullgraph=place != "across a break", backend="aot_eager")
    def run(mask):
        if mask is None and queries == 5:
            mask = masking.create_causal_mask(config, q[:, 0], None, None)
        elif mask is None:
            mask = masking.create_bidirectional_mask(config, q[:, 0], None, k[:, 0])
        if place != "edited outside":
            EDITS[edit](mask)
        if place == "across a break":
            torch._dynamo.graph_break()
        return attention("hipattn", q, k, v, mask)

    mask = mask_for("hipattn", q, k) if "outside" in place else None
    if place == "edited outside":
        run(mask)
        EDITS[edit](mask)
    assert_near(run(mask), expected)
    if mask is not None:
        assert_near(attention("hipattn", q, k, v, mask), expected)


@on_kernels
@torch.no_grad()
def test_edit_by_a_hook_of_a_compiled_model(backend, fresh_compiler):
    models = decoders(backend, "llama")
    for model in models:
        model.model.layers[1].register_forward_pre_hook(
            lambda _, args, kwargs: EDITS["item"](kwargs["attention_mask"]), with_kwargs=True
        )
    models[0].compile(fullgraph=True, backend="eager")
    ids = batch(backend)["input_ids"]
    assert_near(*(model(ids).logits for model in models))


@on_kernels
@pytest.mark.parametrize("queries", [1, 5])
@pytest.mark.parametrize("how", ["method", "attribute", "compiled"])
def test_mask_that_requires_grad(backend, queries, how, fresh_compiler):
    q, k, v = inputs_of_attention(backend, queries)
    results = []
    for name in ("hipattn", "eager"):
        mask = mask_for(name, q, k)
        if how == "method":
            mask.requires_grad_()
        else:
            mask.requires_grad = True
        run = (
            torch.compile(attention, fullgraph=True, backend="aot_eager") if how == "compiled" else attention
        )
        out = run(name, q, k, v, mask)
        out.square().sum().backward()
        assert mask.requires_grad
        results.append((out, mask.grad))
    assert_all_near(*results)


@on_cpu
def test_mask_that_requires_grad_in_a_reentrant_checkpoint(backend):
    q, k, v = inputs_of_attention(backend, 5)
    gradients = []
    for name in ("hipattn", "eager"):
        mask = mask_for(name, q, k)
        mask.requires_grad = True
        out = torch.utils.checkpoint.checkpoint(
            attention, name, q.requires_grad_(), k, v, mask, use_reentrant=True
        )
        out.square().sum().backward()
        gradients.append(mask.grad)
    assert_near(*gradients)


@on_cpu
@pytest.mark.parametrize("queries", [1, 5])
def test_mask_keeps_the_padding_that_it_was_made_with(backend, queries):
    q, k, v = inputs_of_attention(backend, queries)
    results = []
    for name in ("hipattn", "eager"):
        padding = torch.arange(5) < torch.tensor([[5], [3]])
        config = transformers.LlamaConfig(attn_implementation=name)
        mask = masking.create_bidirectional_mask(config, q[:, 0], padding, k[:, 0])
        padding[:, 1] = False
        results.append((attention(name, q, k, v, mask), mask.clone()))
    torch.testing.assert_close(*results)


@on_cpu
@torch.no_grad()
def test_mask_keeps_the_length_of_the_static_cache_that_it_was_made_with(backend):
    ids, masks = batch(backend)["input_ids"], []
    for model in decoders(backend, "llama"):
        cache = transformers.StaticCache(model.config, max_cache_len=32)
        model(ids[:, :4], past_key_values=cache)
        masks.append(masking.create_causal_mask(model.config, torch.empty(2, 3, 0), None, cache))
        model(ids[:, 4:9], past_key_values=cache)
    q, (k, v) = torch.randn(2, 2, 3, 16), torch.randn(2, 2, 2, 32, 16)
    assert_near(attention("hipattn", q, k, v, masks[0]), attention("eager", q, k, v, masks[1]))
    assert torch.equal(*masks)


@on_kernels
@pytest.mark.parametrize(
    ("edited", "compiled"),
    [("padding", False), ("offsets", False), ("full mask", False), ("full mask", True)],
)
def test_edit_between_forward_and_backward(backend, edited, compiled, fresh_compiler):
    q, k, v = inputs = [each.requires_grad_() for each in inputs_of_attention(backend, 5)]
    config = transformers.LlamaConfig(attn_implementation="hipattn")
    given = {
        "padding": torch.arange(5) < torch.tensor([[5], [3]]),
        "full mask": torch.randn(2, 1, 5, 5),
        "offsets": torch.tensor([0, 2, 5, 10], dtype=torch.int32),
    }[edited].to(backend.device)

    def loss():
        mask = None if edited == "offsets" else masking.create_causal_mask(config, q[:, 0], given, None)
        offsets = given if edited == "offsets" else None
        return attend(None, q, k, v, mask, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets)[0].square().sum()

    expected = torch.autograd.grad(loss(), inputs)
    actual = (torch.compile(loss, fullgraph=True, backend="inductor") if compiled else loss)()
    given.data[..., 1] = 0
    assert_all_near(torch.autograd.grad(actual, inputs), expected)


@on_cpu
def test_offsets_edited_before_a_checkpoint_recomputes(backend):
    model, _ = decoders(backend, "llama")
    model.train().gradient_checkpointing_enable()
    offsets = torch.tensor([0, 9, 19, 38], dtype=torch.int32)
    inputs = {"input_ids": batch(backend)["input_ids"], "cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
    expected, actual = (model(**inputs).logits.square().mean() for _ in range(2))
    expected = torch.autograd.grad(expected, list(model.parameters()))
    offsets[1] = 4
    assert_all_near(torch.autograd.grad(actual, list(model.parameters())), expected)


@pytest.mark.parametrize("backend", ["cpu", "gpu"], indirect=True)
@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize(
    "read", [torch.tensor, torch.func.grad(lambda x: x.exp().sum())], ids=["tensor", "grad"]
)
def test_read_that_is_no_torch_function_gives_nan(backend, read):
    q, k, _ = inputs_of_attention(backend, 5)
    assert read(mask_for("hipattn", q, k)).isnan().all()
    assert torch.equal(read(mask_for("hipattn", q, k).clone()), read(mask_for("eager", q, k)))


@on_cpu
def test_move_to_its_own_device_makes_no_elements(backend):
    q, k, _ = inputs_of_attention(backend, 5)
    mask = mask_for("hipattn", q, k)
    moved = mask.to("cpu", non_blocking=False)
    with torch._C.DisableTorchFunctionSubclass():  # asking the mask for its storage would make the elements
        assert moved.untyped_storage().nbytes() == mask.element_size()
    assert torch.equal(mask.to(torch.float64), mask_for("eager", q, k).double())
