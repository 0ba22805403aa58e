"""Every public function that takes tensors compiles with fullgraph=True."""

import inspect

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import hipattn
from hipattn import bert_padding

randn = torch.randn


def int32(*values):
    return torch.tensor(values, dtype=torch.int32)


def sample_arguments():
    q, k, offsets = randn(2, 5, 4, 8), randn(2, 7, 2, 8), int32(0, 2, 5)
    weights, pages = randn(2, 5, 4), (randn(3, 16, 8), randn(2, 5, 4), int32([2], [0]), int32(9, 16))
    new = randn(2, 1, 2, 8)
    mask = torch.tensor([[1, 1, 0, 0, 0], [0, 1, 1, 1, 0]])
    return {
        hipattn.conv1x1: (q, randn(3, 5), randn(3), 2),
        hipattn.scaled_dot_product_attention: (q[0], q[1], q[1], randn(4, 4)),
        hipattn.flash_attn_func: (q, k, k, 0.0, 0.3, True, (3, 0)),
        hipattn.flash_attn_kvpacked_func: (q, randn(2, 7, 2, 2, 8)),
        hipattn.flash_attn_qkvpacked_func: (randn(2, 5, 3, 2, 8),),
        hipattn.flash_attn_varlen_func: (q[0], q[1], q[1], offsets, offsets, 3, 3),
        hipattn.flash_attn_varlen_kvpacked_func: (q[0], randn(5, 2, 2, 8), offsets, offsets, 3, 3),
        hipattn.flash_attn_varlen_qkvpacked_func: (randn(5, 3, 2, 8), offsets, 3),
        hipattn.flash_attn_with_kvcache: (q[:, :1], k, k, new, new, None, None, int32(3, 6)),
        hipattn.indexer_scores: (q[0], k[0, :, 0], weights[0]),
        hipattn.indexer_topk: (q, k[:, :, 0], weights, 3),
        hipattn.paged_indexer_scores: (q, *pages),
        hipattn.paged_indexer_topk: (q, *pages, 3),
        bert_padding.index_first_axis: (q[0], torch.tensor([3, 1])),
        bert_padding.pad_input: (q[0], torch.tensor([0, 1, 4, 5, 6]), 2, 4),
        bert_padding.unpad_input: (q, mask, mask.flip(1)),
    }


def functions_of_tensors(module):
    for member in (getattr(module, name) for name in module.__all__):
        if inspect.ismodule(member):
            yield from functions_of_tensors(member)
        elif inspect.isfunction(member) and "Tensor" in str(
            list(inspect.signature(member).parameters.values())
        ):
            yield member


FUNCTIONS = {function.__name__: function for function in functions_of_tensors(hipattn)}


def test_each_function_has_a_sample():
    assert set(FUNCTIONS.values()) == set(sample_arguments())


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_compiles_whole(name, dynamic):
    function, given = FUNCTIONS[name], sample_arguments()
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    results = []
    sized_by_data = function is bert_padding.unpad_input
    with torch._dynamo.config.patch(
        capture_scalar_outputs=sized_by_data, capture_dynamic_output_shape_ops=sized_by_data
    ):
        for each in (compiled, function):
            arguments = tree_map_only(torch.Tensor, torch.clone, given[function])
            results.append(tree_leaves((each(*arguments), [x for x in arguments if x is not None])))
    torch.testing.assert_close(*results)


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_a_padded_batch_trains_through_varlen_in_one_graph(compiler):
    def attend(qkv, mask):
        tokens, indices, offsets, longest, _ = bert_padding.unpad_input(qkv, mask)
        out = hipattn.flash_attn_varlen_qkvpacked_func(tokens, offsets, longest, causal=True)
        return bert_padding.pad_input(out, indices, *mask.shape)

    qkv, compiled = (
        randn(2, 4, 3, 2, 8, requires_grad=True),
        torch.compile(attend, backend=compiler, fullgraph=True),
    )
    with torch._dynamo.config.patch(
        capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True, error_on_recompile=True
    ):
        for mask in torch.tensor([[[1, 1, 1, 0], [0, 0, 1, 1]], [[1, 0, 0, 0], [0, 0, 0, 0]]]):
            outs = compiled(qkv, mask), attend(qkv, mask)
            torch.testing.assert_close(*((out, torch.autograd.grad(out.sin().sum(), qkv)) for out in outs))
