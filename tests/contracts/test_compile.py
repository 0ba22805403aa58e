"""Every op under torch.compile, torch.export, fake tensors and GPU graphs."""

import inspect
import io
from dataclasses import replace

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_leaves, tree_map_only

import hipattn
from hipattn import bert_padding
from hipattn._cli.faults import _SCALAR_CPU_CODE
from tests.contracts.helpers import (
    BF16,
    F16,
    F32,
    Model,
    every_op,
    on_both_gpu_paths,
    our_ops,
    tensors_of,
)
from tests.contracts.properties.memory import bits
from tests.contracts.properties.samples import ONLY_FP8, sample
from tests.integrations.model_helpers import on_kernels
from tests.ops.indexer.helpers import assert_same

randn = torch.randn


def int32(*values):
    return torch.tensor(values, dtype=torch.int32)


def sample_arguments():
    q, k, offsets = randn(2, 5, 4, 8), randn(2, 7, 2, 8), int32(0, 2, 5)
    weights, pages = randn(2, 5, 4), (randn(3, 16, 8), randn(2, 5, 4), int32([2], [0]), int32(9, 16))
    new = randn(2, 1, 2, 8)
    mask = torch.tensor([[1, 1, 0, 0, 0], [0, 1, 1, 1, 0]])
    lists, latent = torch.randint(-1, 7, (2, 5, 3), dtype=torch.int32), randn(2, 5, 4, 512).bfloat16()
    records = torch.randint(60, (3, 4, 1, 584), dtype=torch.uint8)
    from_records = (None, None, 512, *hipattn.get_mla_metadata(), None, False, True, lists, randn(4))
    return {
        hipattn.append_mla_cache: (latent[0, 0], records, int32(9, -1, 2)),
        hipattn.flash_mla_sparse_fwd: (
            q[0],
            k[0, :, :1],
            lists[0, :, None],
            0.3,
            6,
            randn(4),
            int32(3, 2, 1, 0, 3),
        ),
        hipattn.flash_mla_with_kvcache: (latent, records, *from_records, records, lists, int32(3, 1)),
        hipattn.sparse_attention: (q, k, k[..., :6], lists),
        hipattn.append_kv_cache: (*randn(2, 3, 2, 8), k, randn(2, 7, 2, 8), int32(9, -1, 2)),
        hipattn.apply_rotary: (q, randn(5, 3), randn(5, 3)),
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
        hipattn.merge_attention: (q, randn(2, 4, 5), randn(2, 5, 4, 8), randn(2, 4, 5)),
        hipattn.paged_indexer_scores: (q, *pages),
        hipattn.paged_indexer_topk: (q, *pages, 3),
        hipattn.sparse_indexer_scores: (q, k[:, :, 0], weights, int32(6, -1, 0).expand(2, 5, 3)),
        bert_padding.index_first_axis: (q[0], torch.tensor([3, 1])),
        bert_padding.index_first_axis_residual: (q[0], torch.tensor([3, 1])),
        bert_padding.index_put_first_axis: (q, torch.tensor([3, 1]), 4),
        bert_padding.unpad_input_for_concatenated_sequences: (q, int32(2, 1, 0, 0, 0).expand(2, 5)),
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
            results.append(tree_leaves((each(*arguments), list(filter(torch.is_tensor, arguments)))))
    torch.testing.assert_close(*results)


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.exhaustive)])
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


@pytest.mark.core
@every_op
def test_fake_results_have_the_real_types_and_strides(one_of_each, op):
    dtypes = (F16, BF16) if op.startswith("fp8") else (F16, BF16, F32)
    for dtype in dtypes if op not in ONLY_FP8 else (torch.float8_e4m3fn,):
        case = sample(op, one_of_each, dtype=dtype, wanted=())
        tensors, real = tensors_of(case), {}
        hipattn.explain(lambda: real.update(case.run(tensors)))  # noqa: B023
        with FakeTensorMode() as mode:
            fake = case.run({name: mode.from_tensor(x) for name, x in tensors.items()})
        for name, x in real.items():
            assert (fake[name].dtype, fake[name].shape, fake[name].stride()) == (x.dtype, x.shape, x.stride())
        assert "lse" not in real or real["lse"].dtype == F32


@on_both_gpu_paths
def test_strides_that_inductor_chooses(backend, fresh_compiler):
    """It may leave out a `.contiguous()`, or lay its result out otherwise. One graph holds all the ops."""
    cases = [
        sample(op, backend, wanted=()) for op in ("varlen", "paged-kv-cache", "indexer", "paged-indexer")
    ]

    def run_all(swapped):
        calls = [{**given, "q": given["q"].transpose(0, 1).contiguous()} for given in swapped]
        return [
            case.forward(call) if hasattr(case, "forward") else case.run(call)
            for case, call in zip(cases, calls, strict=True)
        ]

    def inputs():
        return [{**given, "q": given["q"].transpose(0, 1).contiguous()} for given in map(tensors_of, cases)]

    compiled = torch.compile(run_all, fullgraph=True, options=_SCALAR_CPU_CODE)
    with torch.inference_mode():
        assert_same(compiled(inputs()), run_all(inputs()))


@every_op
def test_a_replayed_graph_sees_new_values_lengths_and_pages(gpu, op):
    case = sample(op, gpu)
    captured = tensors_of(case)
    draws = (tensors_of(replace(case, seed=seed)) for seed in range(5, 500))
    later = next(each for each in draws if all(each[name].shape == x.shape for name, x in captured.items()))
    case.run(captured)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = case.run(captured)
    for name, tensor in captured.items():
        bits(tensor).copy_(bits(later[name]))
    graph.replay()
    assert_same(results, case.run(later))
    for name in case.written:
        assert_same(captured[name], later[name])


class Step(torch.nn.Module):
    """An engine's use of attention: an append to an fp8 cache, and then all sequences at once into `out`."""

    def forward(self, qkv, caches, slots, offsets, lengths, table, descale, out):
        (q, k, v), descales = qkv.unbind(1), {"k_descale": descale, "v_descale": descale}
        hipattn.append_kv_cache(k, v, caches[0], caches[1], slots, **descales)
        hipattn.flash_attn_varlen_func(
            q, caches[0], caches[1], offsets, seqused_k=lengths, block_table=table, out=out, **descales
        )
        return out + 1


def step_arguments(backend, tokens):
    torch.manual_seed(tokens)
    qkv, caches = backend.randn(tokens, 3, 2, 64, dtype=F16), backend.randn(2, 2, 16, 2, 64)
    lists = int32(5, *range(16, 15 + tokens)), int32(0, 1, tokens), int32(6, tokens - 1), int32([0], [1])
    given = qkv, caches.to(torch.float8_e4m3fn), *lists, torch.tensor(0.5), torch.zeros_like(qkv[:, 0])
    return tuple(x.to(backend.device) for x in given)


@on_kernels
@pytest.mark.parametrize("strict", [False, True])
def test_export_keeps_an_engines_writes_and_their_order(backend, strict, fresh_compiler):
    tokens = {0: torch.export.Dim("tokens", min=2, max=17)}
    dynamic = (tokens, None, tokens, None, None, None, None, tokens)
    program = torch.export.export(Step(), step_arguments(backend, 7), dynamic_shapes=dynamic, strict=strict)
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    for each in (torch.export.load(file), program.run_decompositions()):
        given, expected = step_arguments(backend, 9), step_arguments(backend, 9)
        assert torch.equal(each.module()(*given), Step()(*expected))
        assert all(map(torch.equal, map(bits, given), map(bits, expected)))


@on_kernels
@pytest.mark.parametrize("strict", [False, True])
def test_export_with_a_dynamic_length(backend, strict, fresh_compiler):
    model = Model().to(backend.device)
    dynamic = ({3: torch.export.Dim("length", min=2, max=4096)},)
    program = torch.export.export(model, (backend.randn(2, 8, 2, 5),), dynamic_shapes=dynamic, strict=strict)
    assert our_ops(program) == ["hipattn.conv1x1.default", "hipattn.flash_attn.default"]
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    x = backend.randn(2, 8, 2, 9)
    for each in (torch.export.load(file), program.run_decompositions()):
        assert torch.equal(each.module()(x), model(x))
