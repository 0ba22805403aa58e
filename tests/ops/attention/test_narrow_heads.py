"""Heads of up to 32, where even the general forward kernel takes the lazy softmax."""

import pytest
import torch

from tests.ops.attention.gradient_helpers import check_gradients, make_call
from tests.ops.kv_cache.helpers import make_call as make_cache_call
from tests.ops.kv_cache.helpers import run_and_check as check_cache

pytestmark = pytest.mark.parametrize("backend", ["gfx942", "gfx1151", "gpu", "gpu-portable"], indirect=True)


def test_keys_under_the_lowest_bias_give_way_to_later_ones(backend):
    mask = torch.zeros(37, 200, device=backend.device)
    mask[:, :130] = mask[5] = torch.finfo(mask.dtype).min
    check_gradients(make_call(backend, 37, 200, size=32) | {"mask": mask})


@pytest.mark.parametrize("options", [{}, {"dropout_p": 0.25}, {"softcap": 2.0}], ids=str)
def test_a_bias_that_rises_slowly_or_steeply(backend, options):
    slopes = torch.logspace(-3, 0, 37, device=backend.device)
    mask = slopes[:, None] * torch.arange(-200, 0, device=backend.device)
    mask[::3, :70] = -torch.inf
    check_gradients(make_call(backend, 37, 200, size=27) | {"mask": mask} | options)


def test_paged_decode_with_split_kv(backend):
    shape = {"size": 27, "capacity": 400, "page_size": 16}
    check_cache(make_cache_call(backend, (390, 5), queries=1, new=None, num_splits=3, **shape))
