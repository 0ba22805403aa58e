"""The public functions as Python objects, and under autocast."""

import inspect
import pickle

import pytest
import torch

import hipattn
from tests.ops.attention.helpers import assert_same_bits


def test_each_pickles_and_shows_its_arguments(flash_attn):
    names = [name for name in dir(flash_attn) if name.endswith(("_func", "_kvcache"))]
    assert len(names) == 7
    for name in names:
        function = getattr(flash_attn, name)
        assert pickle.loads(pickle.dumps(function)) is function
        assert inspect.getfullargspec(function) == inspect.getfullargspec(getattr(hipattn, name))


def test_compiling_one_leaves_the_others_their_recompilations(flash_attn, fresh_compiler):
    qkv = torch.randn(1, 5, 3, 2, 8)
    with torch._dynamo.config.patch(recompile_limit=1):
        packed = torch.compile(flash_attn.flash_attn_qkvpacked_func, backend="eager", fullgraph=True)(qkv)
        apart = torch.compile(flash_attn.flash_attn_func, backend="eager", fullgraph=True)(*qkv.unbind(2))
    assert_same_bits(packed, apart)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_autocast_converts_float32_alone(flash_attn, fresh_compiler, is_compiled):
    attend = flash_attn.flash_attn_func
    attend = torch.compile(attend, backend="aot_eager", fullgraph=True) if is_compiled else attend
    x = torch.randn(1, 5, 2, 8)
    large = (1e6 * x).bfloat16()
    with torch.autocast("cpu", torch.float16):
        kept, converted = attend(q=large, k=large, v=large), attend(x, x, x)
        dropped = [flash_attn.flash_attn_func(y, y, y, 0.1, return_attn_probs=True)[0] for y in (large, x)]
    assert_same_bits((kept, converted), tuple(hipattn.flash_attn_func(y, y, y) for y in (large, x.half())))
    assert [out.dtype for out in dropped] == [torch.bfloat16, torch.float16]


def test_bad_calls_for_the_probabilities_are_named(flash_attn):
    x, offsets = torch.randn(5, 2, 8), torch.tensor([0, 5]).int()
    with pytest.raises(ValueError, match="max_seqlen_q and max_seqlen_k size the probabilities"):
        flash_attn.flash_attn_varlen_func(x, x, x, offsets, offsets, dropout_p=0.1, return_attn_probs=True)
    with pytest.raises(TypeError, match="but 12 were given"):
        flash_attn.flash_attn_func(*[x[None]] * 3, 0.0, None, False, (-1, -1), 0.0, None, False, True, False)
