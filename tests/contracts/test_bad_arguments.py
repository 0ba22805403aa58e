"""Each tensor argument of each op, replaced in turn by one that no kernel can read."""

import pytest
import torch

import hipattn
from tests.contracts.properties.samples import sample
from tests.ops.attention.helpers import assert_same_bits, flash_attn, int32, make_qkv
from tests.ops.kv_cache.helpers import copy_of, make_call

pytestmark = pytest.mark.filterwarnings("ignore:.*nested tensors")


def attention(backend):
    call = dict(zip("qkv", make_qkv(backend), strict=True))
    call.update(mask=backend.randn(37, 83), alibi_slopes=backend.randn(2), sinks=backend.randn(2))
    call.update(block_mask=backend.randn(3, 6) > 0, block_size=(16, 16))
    return flash_attn, {**call, "seqlens_q": int32([9, 3], backend), "seqlens_k": int32([5, 80], backend)}


def varlen(backend):
    q, k, v = make_qkv(backend, 9, 16)
    call = {
        "q": q[0],
        "k": k,
        "v": v,
        "block_table": int32([[1]], backend),
        "max_seqlen_q": 9,
        "max_seqlen_k": 9,
    }
    call.update(cu_seqlens_q=int32([0, 9], backend), cu_seqlens_k=int32([0, 9], backend))
    return hipattn.flash_attn_varlen_func, call


def decode(backend):
    return hipattn.flash_attn_with_kvcache, make_call(
        backend, rotary_dim=16, page_size=16, cache_leftpad=[1, 2]
    )


def fp8_step(backend):
    return hipattn.flash_attn_varlen_func, sample("fp8-varlen", backend).draw_values().tensors


def fp8_decode(backend):
    function, call = decode(backend)
    call.update({name: call[name].to(torch.float8_e4m3fn) for name in ("k_cache", "v_cache")})
    call.update(k_descale=backend.randn(2).exp(), v_descale=backend.randn(2).exp())
    return function, {**call, "out": torch.zeros_like(call["q"])}


def slot_append(backend):
    _, call = fp8_decode(backend)
    kept = {name: call[name] for name in ("k_cache", "v_cache", "k_descale", "v_descale")}
    tokens = {"k": call["k"][0], "v": call["v"][0], "slot_mapping": int32([4, -1, 17], backend)}
    return hipattn.append_kv_cache, kept | tokens


def convolution(backend):
    sizes = {"x": (2, 8, 4, 4), "weight": (8, 8), "bias": (8,)}
    return hipattn.conv1x1, {name: backend.randn(*size) for name, size in sizes.items()}


def indexer(backend):
    sizes = {"q": (1, 2, 4, 8), "k": (1, 9, 8), "weights": (1, 2, 4), "k_scale": (1, 9)}
    call = {name: backend.randn(*size) for name, size in sizes.items()}
    return hipattn.indexer_scores, {
        **call,
        "k_start": int32([[1, 2]], backend),
        "k_end": int32([[5, 6]], backend),
    }


def paged_indexer(backend):
    _, call = indexer(backend)
    call.update(k_cache=call.pop("k"), block_table=call.pop("k_start"), seqlens_k=call.pop("k_end"))
    return hipattn.paged_indexer_scores, call


def sparse_indexer(backend):
    _, call = indexer(backend)
    del call["k_start"], call["k_end"]
    return hipattn.sparse_indexer_scores, {**call, "indices": int32([[[8, 0, 3], [2, 2, 5]]], backend)}


def merge(backend):
    sizes = {"out_a": (5, 2, 8), "lse_a": (2, 5), "out_b": (5, 2, 8), "lse_b": (2, 5), "out": (5, 2, 8)}
    return hipattn.merge_attention, {name: backend.randn(*size) for name, size in sizes.items()}


def rotary(backend):
    call = sample("rotary-in-place", backend, first=torch.int32).draw_values().tensors
    return hipattn.apply_rotary, {**call, "inplace": True}


def sparse(backend):
    call = sample("sparse", backend, wanted=()).draw_values().tensors
    return hipattn.sparse_attention, call


def mla_prefill(backend):
    _, call = sparse(backend)
    tensors = {"q": call["q"][0], "kv": call["k"][0, :, :1], "indices": call["indices"][0, :, None]}
    tensors.update(attn_sink=call["sinks"], topk_length=int32([5, 30], backend))
    return hipattn.flash_mla_sparse_fwd, {**tensors, "sm_scale": 0.1, "d_v": 8}


def mla_decode(backend):
    call = sample("mla-decode", backend).draw_values().tensors
    call.update(k_cache=call.pop("k"), attn_sink=call.pop("sinks"))
    return hipattn.flash_mla_with_kvcache, {**call, "head_dim_v": 8, "tile_scheduler_metadata": None}


def fp8_mla_decode(backend):
    given = sample("fp8-mla-decode", backend).draw_values().tensors
    call = {"q": given["q"], "indices": given["indices"], "extra_indices_in_kvcache": given["extra_indices"]}
    call.update(k_cache=given["k"].view(torch.uint8), extra_k_cache=given["extra_k"].view(torch.uint8))
    call.update(topk_length=given["lengths"], extra_topk_length=given["extra_lengths"])
    unused = dict.fromkeys(("block_table", "cache_seqlens", "tile_scheduler_metadata"))
    return hipattn.flash_mla_with_kvcache, {**call, **unused, "head_dim_v": 512, "is_fp8_kvcache": True}


def mla_append(backend):
    return hipattn.append_mla_cache, sample("fp8-mla-append", backend).draw_values().tensors


each_op = pytest.mark.parametrize(
    "op",
    [
        attention,
        varlen,
        fp8_step,
        decode,
        fp8_decode,
        slot_append,
        convolution,
        indexer,
        paged_indexer,
        sparse_indexer,
        merge,
        rotary,
        sparse,
        mla_prefill,
        mla_decode,
        fp8_mla_decode,
        mla_append,
    ],
)


def assert_each_is_refused(function, call, spoil, message, error=ValueError, but=lambda tensor: False):
    """`{name}` in the message stands for the argument."""
    before = copy_of(call)
    for name in (name for name, value in call.items() if torch.is_tensor(value) and not but(value)):
        with pytest.raises(error, match=message.format(name=name)):
            function(**{**call, name: spoil(call[name])})
    assert_same_bits(call, before)


@each_op
@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (torch.Tensor.to_sparse, "has the layout Sparse"),
        (lambda x: torch.nested.nested_tensor([x]), "is nested"),
        (lambda x: torch.nested.nested_tensor([x], layout=torch.jagged), "is nested"),
    ],
    ids=["sparse", "nested", "jagged"],
)
def test_a_tensor_that_is_not_strided_is_named(backend, op, spoil, message):
    """torch can't make such a tensor of fp8."""
    message = "^{name} must be a strided tensor, but " + message
    assert_each_is_refused(*op(backend), spoil, message, but=lambda x: x.dtype == torch.float8_e4m3fn)


@each_op
def test_a_tensor_on_another_device_is_named(one_of_each, op):
    assert_each_is_refused(*op(one_of_each), lambda x: x.to("meta"), "must be on .* device.*meta")


def freed(tensor):
    tensor = tensor.clone()
    tensor.untyped_storage().resize_(0)
    return tensor


@each_op
@pytest.mark.parametrize("backend", ["gfx942", "gpu"], indirect=True)
def test_a_tensor_whose_storage_is_freed_is_refused(backend, op):
    """The message is torch's where the op takes a view first."""
    assert_each_is_refused(
        *op(backend), freed, "storage has been freed|storage of size 0", (ValueError, RuntimeError)
    )


def misaligned(tensor):
    memory = bytearray(tensor.nbytes + 1)
    return torch.frombuffer(memory, dtype=tensor.dtype, offset=1).view(tensor.shape)


@each_op
@pytest.mark.parametrize("backend", ["gfx942"], indirect=True)
def test_a_tensor_between_elements_is_refused(backend, op):
    """Any address suits a bool or fp8."""
    message = "must start on a multiple of its element size"
    assert_each_is_refused(*op(backend), misaligned, message, but=lambda tensor: tensor.itemsize == 1)


@each_op
@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
def test_none_for_a_tensor_is_named(backend, op):
    function, call = op(backend)
    required = {"q", "x", "weight", "weights", "k_cache", "v_cache", "cu_seqlens_q", "slot_mapping"}
    required |= {"out_a", "lse_a", "out_b", "lse_b", "kv"} | (
        {"indices"} if op in (sparse, mla_prefill) else set()
    )
    for name in (required | ({"k", "v"} if op not in (decode, fp8_decode) else set())) & set(call):
        with pytest.raises(ValueError, match=f"^{name} must be a tensor, but is None"):
            function(**{**call, name: None})
    for name in {"cu_seqlens_k", "seqused_k"} & set(call):
        with pytest.raises(ValueError, match=r"^cu_seqlens_q needs cu_seqlens_k, or seqused_k"):
            function(**{**call, name: None})


@pytest.mark.parametrize(("softcap", "scale"), [(1e-50, 1.0), (1e-40, 1e-9), (1e-30, 1e9), (1e39, 1.0)])
def test_a_softcap_that_float32_cannot_apply_is_refused(one_of_each, softcap, scale):
    with pytest.raises(ValueError, match="softcap must be 0 for none, or"):
        flash_attn(*make_qkv(one_of_each), scale=scale, softcap=softcap)
