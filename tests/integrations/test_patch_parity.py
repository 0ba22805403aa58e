"""A program gives the same values, shapes, strides and errors under `hipattn.patch()` as without it."""

import contextlib
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import hipattn
from tests.integrations.model_helpers import assert_all_near, assert_near, on_kernels, output_and_gradients
from tests.integrations.patch_helpers import SDPA, attend, encoder, exact_convolutions

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
sdpa = F.scaled_dot_product_attention


@pytest.fixture(autouse=True)
def _exact_convolutions():
    with exact_convolutions():
        yield


def both(function, *args, **kwargs):
    """hipattn's result and torch's."""
    expected = function(*args, **kwargs)
    with hipattn.patch() as patch:
        out = function(*args, **kwargs)
    assert patch.report().taken and not patch.report().left
    return out, expected


def memory_order(tensor):
    return sorted((dim for dim in range(tensor.dim()) if tensor.size(dim) > 1), key=tensor.stride)


def assert_same(out, expected, tolerance=1e-4):
    assert (out.shape, out.dtype) == (expected.shape, expected.dtype)
    assert_near(out, expected, tolerance)
    assert memory_order(out) == memory_order(expected)
    assert out.permute(*sorted(range(out.dim()), key=out.stride, reverse=True)).is_contiguous()


def laid_out(backend, size, order, dtype):
    return torch.empty_permuted(size, order, dtype=dtype, device=backend.device).copy_(backend.randn(*size))


def queries(backend, size, dtype):
    """Every dense layout, and then slices and broadcasts."""
    for order in itertools.permutations(range(4)):
        yield laid_out(backend, size, order, dtype)
    for order in itertools.permutations(range(3)):
        whole = laid_out(backend, [2 * each for each in size], (*order, 3), dtype)
        yield whole[tuple(slice(each) for each in size)]
        for dim in range(3):
            yield laid_out(backend, size, (*order, 3), dtype).narrow(dim, 0, 1).expand(size)


CALLS = {
    "plain": lambda q: (q, q, q),
    "masked": lambda q: (q, q, q, torch.ones(q.size(2), q.size(2), device=q.device).tril().bool()),
    "narrow values": lambda q: (q, q, q[..., :8].contiguous()),
    "one key head": lambda q: (q, q[:, :1], q[:, :1]),
    "three dimensions": lambda q: (q[0], q[0], q[0]),
    "five dimensions": lambda q: (q[None], q[None], q[None]),
}


@on_kernels
@pytest.mark.parametrize("call", CALLS)
def test_attention_has_torchs_strides(backend, call):
    cases = [((2, 3, 8, 16), torch.float32)]
    if backend.is_gpu:  # where each back end has its own layout
        cases += [
            (size, torch.float16) for size in ((2, 3, 8, 16), (2, 3, 8, 20), (2, 3, 1, 16), (1, 3, 8, 16))
        ]
    fused = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION]
    orders = [
        [*fused[first:], *fused[:first], SDPBackend.MATH] for first in range(3 if backend.is_gpu else 1)
    ]
    for (size, dtype), order in itertools.product(cases, orders):
        for q in queries(backend, size, dtype):
            try:
                with sdpa_kernel(order, set_priority=True):
                    out, expected = both(sdpa, *CALLS[call](q))
            except RuntimeError as error:
                # torch chooses these back ends for some layouts on which they fail.
                if "not correctly aligned" in str(error) or "cuDNN Frontend" in str(error):
                    continue
                raise
            assert_same(out, expected, 1e-4 if dtype == torch.float32 else 2**-8)


SHAPES = [
    ([(5, 16), (7, 16), (7, 8), (5, 7)], False),
    ([(5, 16), (3, 7, 16), (2, 1, 7, 8), (3, 1, 7)], False),
    ([(2, 1, 5, 16), (1, 3, 7, 16), (1, 1, 7, 16), (2, 3, 5, 7)], False),
    ([(4, 5, 16), (2, 7, 16), (1, 7, 16), (4, 1, 7)], True),
    ([(2, 4, 5, 16), (2, 2, 7, 16), (2, 2, 7, 16), (2, 1, 1, 7)], True),
    ([(2, 1, 4, 5, 16), (3, 2, 7, 16), (2, 7, 16), (7,)], True),
]


@on_kernels
@pytest.mark.parametrize("sizes, enable_gqa", SHAPES, ids=str)
def test_attention_broadcasts_as_torchs_does(backend, sizes, enable_gqa):
    tensors = [backend.randn(*size).requires_grad_() for size in sizes]
    outputs = both(sdpa, *tensors, enable_gqa=enable_gqa)
    assert_same(*outputs)
    assert_all_near(*(torch.autograd.grad(each.square().sum(), tensors) for each in outputs))


IMAGES = {
    "contiguous": lambda x: x,
    "channels_last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "tokens": lambda x: x.new_empty_strided((1, 8, 4, 5), (8, 1, 40, 8)).copy_(x[:1]),
    "transposed": lambda x: x.contiguous(memory_format=torch.channels_last).mT,
    "unbatched": lambda x: x[0],
    "unbatched channels_last": lambda x: x.contiguous(memory_format=torch.channels_last)[0],
}


@on_kernels
@pytest.mark.parametrize("image", IMAGES)
def test_convolution_has_torchs_strides(backend, image):
    x = IMAGES[image](backend.randn(2, 8, 4, 5))
    every = ({}, {"stride": (2, 1), "dilation": 2}, {"padding": "same"}, {"padding": "valid"})
    layouts = torch.contiguous_format, torch.channels_last
    for options, layout, has_cudnn in itertools.product(every, layouts, (True, False)):
        conv = nn.Conv2d(8, 6, 1, **options).to(backend.device, memory_format=layout)
        with torch.backends.cudnn.flags(enabled=has_cudnn, allow_tf32=False):
            assert_same(*both(conv, x))


@on_kernels
def test_autocast(backend):
    x, weight = backend.randn(1, 8, 4, 16, dtype=torch.float16), backend.randn(8, 8, 1, 1)
    with torch.autocast(backend.device.type, torch.float16):
        assert_same(*both(sdpa, x, x.float(), x, backend.randn(4, 4)), tolerance=2**-8)
        for padding in (0, "same"):
            assert_same(*both(F.conv2d, x, weight, padding=padding), tolerance=2**-8)


# x is [2, 4, 8, 16], and w is [4, 4, 1, 1].
DOUBTFUL = {
    "types": lambda x, w: sdpa(x, x.half(), x),
    "devices": lambda x, w: sdpa(x, x, x.to("meta")),
    "vectors": lambda x, w: sdpa(x[0, 0, 0], x, x),
    "head sizes": lambda x, w: sdpa(x, x[..., :8], x),
    "lengths": lambda x, w: sdpa(x[0], x[0], x[0, :, :4]),
    "batches": lambda x, w: sdpa(x, x.repeat(2, 1, 1, 1), x),
    "groups without enable_gqa": lambda x, w: sdpa(x, x[:, :2], x[:, :2]),
    "groups that do not divide": lambda x, w: sdpa(x, x[:, :3], x[:, :3], enable_gqa=True),
    "groups of two sizes": lambda x, w: sdpa(x, x[:, :2], x, enable_gqa=True),
    "groups with no heads": lambda x, w: sdpa(x[0, 0], x[0, 0], x[0, 0], enable_gqa=True),
    "mask of another type": lambda x, w: sdpa(x, x, x, x[..., :8].half()),
    "float32 mask": lambda x, w: sdpa(*[x.half()] * 3, x[..., :8].contiguous()).dtype,
    "integer mask": lambda x, w: sdpa(x, x, x, x[..., :8].long()),
    "mask of another size": lambda x, w: sdpa(x, x, x, x),
    "mask that adds a batch": lambda x, w: sdpa(x[:1], x[:1], x, x[..., :8]),
    "mask of a higher rank": lambda x, w: sdpa(x[0], x[0], x[0], x[:1, ..., :8]),
    "mask of one dimension": lambda x, w: sdpa(x, x, x, x[0, 0, 0, :8]),
    "mask and is_causal": lambda x, w: sdpa(x[0], x[0], x[0], x[0, ..., :8], is_causal=True),
    "dropout over 1": lambda x, w: sdpa(x[0], x[0], x[0], dropout_p=1.5),
    "negative dropout": lambda x, w: sdpa(x[0], x[0], x[0], dropout_p=-0.5),
    "no keys": lambda x, w: sdpa(x, x[:, :, :0], x[:, :, :0]),
    "matrix as weight": lambda x, w: F.conv2d(x, w[..., 0, 0]),
    "channels": lambda x, w: F.conv2d(x, w[:, :3]),
    "weight's type": lambda x, w: F.conv2d(x, w.half()),
    "bias's type": lambda x, w: F.conv2d(x, w, w[:, 0, 0, 0].half()),
    "bias's size": lambda x, w: F.conv2d(x, w, w[:3, 0, 0, 0]),
    "stride 0": lambda x, w: F.conv2d(x, w, stride=0),
    "three strides": lambda x, w: F.conv2d(x, w, stride=(1, 1, 1)),
    "negative dilation": lambda x, w: F.conv2d(x, w, dilation=-1),
    "same with a stride": lambda x, w: F.conv2d(x, w, stride=2, padding="same"),
    "unknown padding": lambda x, w: F.conv2d(x, w, padding="full"),
    "no pixels": lambda x, w: F.conv2d(x[:, :, :0], w),
    "no filters": lambda x, w: F.conv2d(x, w[:0]),
    "image's rank": lambda x, w: F.conv2d(x[None], w),
}


@on_kernels
@pytest.mark.parametrize("call", DOUBTFUL)
def test_errors_are_torchs_own(backend, call):
    def outcome():
        try:
            return DOUBTFUL[call](x, w)
        except Exception as error:
            return type(error), str(error)

    x, w = backend.randn(2, 4, 8, 16), backend.randn(4, 4, 1, 1)
    expected = outcome()
    with hipattn.patch():
        result = outcome()
    if isinstance(expected, torch.Tensor):
        assert_near(result, expected)
    else:
        assert result == expected


def padding_of(x, side):
    padding = torch.arange(9, device=x.device) >= torch.tensor([[9], [5]], device=x.device)
    return padding if side == "right" else padding.flip(1)


@on_kernels
def test_transformer_encoder_in_training(backend):
    model, x = encoder(backend)
    assert_all_near(*both(output_and_gradients, model, x, src_key_padding_mask=padding_of(x, "right")))


@on_kernels
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_transformer_encoders_fast_path(backend, mode):
    model, x = encoder(backend)
    causal = torch.ones(9, 9, device=x.device).triu(1).bool()
    model.eval()
    with mode():
        assert_same(*both(model, x))
        assert_same(*both(model, x, src_key_padding_mask=padding_of(x, "left")))
        assert_same(*both(model, x, causal, padding_of(x, "right")))
        out, expected = both(model, x, src_key_padding_mask=padding_of(x, "right"))
        assert_same(out, expected)
        assert not out[1, 5:].any()
        # The first rows of the second sequence see no key.
        torch.testing.assert_close(
            *both(model, x, causal, padding_of(x, "left")), atol=1e-4, rtol=0, equal_nan=True
        )


@on_kernels
@torch.no_grad()
def test_nested_inputs(backend):
    model, x = encoder(backend)
    attention, nested = model.eval().layers[0].self_attn, torch.nested.nested_tensor([x[0], x[1, :5]])
    for function in (model, lambda x: attention(x, x, x, need_weights=False)[0]):
        out, expected = both(function, nested)
        assert_all_near(out.unbind(), expected.unbind())


@on_kernels
@pytest.mark.parametrize("is_training", [False, True])
@torch.no_grad()
def test_attention_weights_are_left_to_torch(backend, is_training):
    attention = nn.MultiheadAttention(32, 2, batch_first=True, device=backend.device).train(is_training)
    x = backend.randn(2, 9, 32)
    expected = attention(x, x, x)
    with hipattn.patch() as patch:
        assert_all_near(attention(x, x, x), expected)
        out, weights = attention(x, x, x, need_weights=False)
        F.softmax(x, -1)
    assert_near(out, expected[0])
    assert weights is None
    assert patch.report().taken == {SDPA: 1}
    assert [(name, calls) for (name, _), calls in patch.report().left.items()] == [
        ("multi_head_attention_forward", 1)
    ]


def beside_math(function, *args, **kwargs):
    """For what only torch's math back end allows. From torch 2.14, it is not the default for 3-D inputs."""
    with hipattn.patch() as patch:
        out = function(*args, **kwargs)
    assert patch.report().taken and not patch.report().left
    with sdpa_kernel(SDPBackend.MATH):
        return out, function(*args, **kwargs)


def with_residual(x):
    out = attend(x)
    out += x
    return out.square()


@on_kernels
@pytest.mark.parametrize("size", [(8, 16), (2, 8, 16), (1, 2, 2, 8, 16)], ids=len)
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_output_changed_in_place(backend, size, reentrant):
    def gradient():
        x = start.clone().requires_grad_()
        out = with_residual(x) if reentrant is None else checkpoint(with_residual, x, use_reentrant=reentrant)
        out.sum().backward()
        return x.grad

    start = backend.randn(*size)
    assert_near(*beside_math(gradient))


@on_kernels
@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_inputs_of_the_math_back_end_changed_in_place(backend, is_checkpointed):
    def layer(x):
        hidden, bias = x * 2, torch.eye(8, device=x.device)
        hidden += sdpa(hidden, hidden, x, bias)
        bias.zero_()
        return hidden.sin()

    def gradient():
        out = checkpoint(layer, x, use_reentrant=False) if is_checkpointed else layer(x)
        return torch.autograd.grad(out.sum(), x)[0]

    x = (backend.randn(1, 2, 2, 8, 16) / 4).requires_grad_()
    assert_near(*both(gradient))


@on_kernels
@pytest.mark.parametrize("is_from_inference", [False, True])
def test_bool_mask_that_autograd_could_not_save(backend, is_from_inference):
    def gradient():
        with torch.inference_mode(is_from_inference):
            mask = torch.ones(8, 8, dtype=torch.bool, device=x.device).tril()
        out = sdpa(x, x, x, mask.expand(1, 2, 8, 8))
        with torch.inference_mode(is_from_inference):
            mask.fill_(True)
        return torch.autograd.grad(out.square().sum(), x)[0]

    x = backend.randn(1, 2, 8, 16).requires_grad_()
    assert_near(*both(gradient))


@on_kernels
def test_output_without_a_gradient_takes_one_in_place(backend):
    def gradient():
        with torch.no_grad():
            out = attend(x)
        out += x
        return torch.autograd.grad(out.square().sum(), x)[0]

    x = backend.randn(8, 16).requires_grad_()
    assert_near(*beside_math(gradient))


FUNCTIONS = {
    "attention": lambda x: attend(x[0]),
    "convolution": lambda x: F.conv2d(x, x[..., :1, :1].expand(2, 2, 1, 1)),
}


@on_kernels
@pytest.mark.parametrize("name", FUNCTIONS)
def test_double_backward(backend, name):
    def penalty_gradient():
        (first,) = torch.autograd.grad(FUNCTIONS[name](x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), x)[0]

    x = backend.randn(1, 2, 3, 16).requires_grad_()
    assert_near(*beside_math(penalty_gradient))


@on_kernels
@pytest.mark.parametrize("name", FUNCTIONS)
def test_vectorized_jacobian_and_hessian(backend, name):
    x, functional = backend.randn(1, 2, 2, 2), torch.autograd.functional
    assert_near(*beside_math(functional.jacobian, FUNCTIONS[name], x, vectorize=True))
    assert_near(
        *beside_math(functional.hessian, lambda x: FUNCTIONS[name](x).square().sum(), x, vectorize=True)
    )


@on_kernels
@pytest.mark.parametrize("function", [lambda x: attend(x[0, 0]), FUNCTIONS["convolution"]], ids=FUNCTIONS)
def test_torch_func(backend, function):
    x, results = backend.randn(1, 2, 2, 2), []
    for context in (hipattn.patch, contextlib.nullcontext):
        with context():
            results.append(torch.func.hessian(lambda x: function(x).square().sum())(x))
    assert torch.equal(*results)
