"""One call of a DeepSeek layer's attention: its data, hipattn's call, and torch's way to the same result."""

import torch
from torch import Tensor

from hipattn._cli import calls, fp8_records, sparse_calls
from hipattn._cli.gathering import Gathering
from hipattn._cli.workloads import Sparse

_PAGE_SIZE = 64


def inputs_and_ours(shape: Sparse, randn: calls.Random) -> tuple[Gathering, calls.Call, Tensor | None]:
    """Also the output's gradient, if the row has one."""
    q = randn(shape.batch, shape.queries, shape.heads, shape.size)
    if shape.topk:
        listed = randn.chances(shape.batch, shape.queries, shape.keys).topk(shape.topk).indices
    else:
        listed = torch.arange(shape.keys, device=q.device).expand(shape.batch, shape.queries, -1)

    if shape.function == "flash_mla_with_kvcache":
        return *_decode(shape, randn, q, listed), None

    inputs = sparse_calls.in_sequences(
        q, randn(shape.batch, shape.keys, 1, shape.size), listed, shape.value_size
    )
    if shape.backward:
        grad = randn(*q.shape[:3], shape.value_size)
        return inputs, sparse_calls.attention_gradients(inputs, listed.int(), grad), grad
    call = sparse_calls.prefill if shape.function == "flash_mla_sparse_fwd" else sparse_calls.attention
    return inputs, call(inputs, listed.int()), None


def eager(inputs: Gathering, grad: Tensor | None) -> calls.Outputs:
    dtype = inputs.q.dtype
    return inputs.forward(_products, dtype) if grad is None else inputs.with_gradients(_products, dtype, grad)


def _decode(shape: Sparse, randn: calls.Random, q: Tensor, listed: Tensor) -> tuple[Gathering, calls.Call]:
    pages = shape.batch * -(-shape.keys // _PAGE_SIZE)
    size = pages, _PAGE_SIZE, 1
    cache = fp8_records.random(randn, *size) if shape.has_records else randn(*size, shape.size)
    table = randn.chances(pages).argsort().view(shape.batch, -1)
    page_of_key = table.gather(1, listed.flatten(1) // _PAGE_SIZE).view(listed.shape)
    inputs = Gathering(q, cache, page_of_key * _PAGE_SIZE + listed % _PAGE_SIZE, shape.value_size)
    if shape.topk:
        return inputs, sparse_calls.decode(inputs, indices=inputs.slots.int())
    lengths = table.new_full((shape.batch,), shape.keys)
    return inputs, sparse_calls.decode(inputs, table.int(), lengths.int())


def _products(q: Tensor, k: Tensor, v: Tensor, slots: Tensor) -> calls.Outputs:
    """Not SDPA, whose flash back end takes no head this wide. These lists have no gaps to mask."""
    return [((q * q.size(2) ** -0.5) @ k.mT).softmax(2) @ v]
