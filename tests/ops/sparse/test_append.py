"""The bytes that `append_mla_cache` writes."""

import pytest
import torch

import hipattn
from tests.contracts.properties import Layout, MlaAppend
from tests.contracts.properties.samples import with_layout
from tests.ops.sparse import records
from tests.ops.sparse.helpers import BF16
from tests.ops.sparse.records import FN, FNUZ, V4, V32

pytestmark = [pytest.mark.two_targets, pytest.mark.parametrize("record", [V32, V4])]

every_format = pytest.mark.parametrize("codes", [FN, FNUZ], ids=str)


def appended(keys, record, dtype):
    """The rows of a cache that is one page."""
    cache = torch.full((1, len(keys), 1, record), 0x55, dtype=torch.uint8, device=keys.device)
    hipattn.append_mla_cache(keys, cache.view(dtype), torch.arange(len(keys), device=keys.device))
    return records.as_rows(cache)


@pytest.mark.core
@every_format
@pytest.mark.parametrize("page_size", [1, 3, 64])
def test_every_byte(backend, record, codes, page_size):
    MlaAppend(
        target=backend.name, tokens=20, padding=1, record=record, codes=codes, page_size=page_size
    ).check()


@pytest.mark.parametrize(
    "layout",
    [
        Layout(gaps=(0, 0, 0, 528)),
        Layout(gaps=(0, 0, 16)),
        Layout(offset=1, side="start"),
        Layout(order=(-3,)),
    ],
    ids=["padded pages", "padded rows", "odd address", "transposed"],
)
def test_any_strides(one_of_each, record, layout):
    case = MlaAppend(target=one_of_each.name, tokens=9, record=record, page_size=4, slot_dtype=torch.int32)
    with_layout(case, layout).check()


def test_the_layout_of_a_page(one_of_each, record):
    """By its numbers, so that the tests' own packing is checked too."""
    keys = torch.full((1, records.HEAD_SIZES[record]), 7.0, dtype=BF16, device=one_of_each.device)
    cache = torch.zeros(1, 2, 1, record, dtype=torch.uint8, device=keys.device)
    hipattn.append_mla_cache(keys, cache, torch.ones(1, dtype=torch.int64, device=keys.device))
    # 7 is 448 / 64.
    code, rotary = [0x7E], [0xE0, 0x40] * 64
    if record == V32:
        expected = [0] * 656 + code * 512 + [0, 0, 0x80, 0x3C] * 4 + rotary
    else:
        expected = [0] * 576 + code * 448 + rotary + [0] * 8 + [127 - 6] * 7 + [0]
    assert cache.flatten().tolist() == expected
    assert torch.equal(records.as_rows(cache)[1:], records.quantised(keys, FN))


@every_format
def test_scales_at_their_edges(backend, record, codes):
    limit = 448 if codes == FN else 224
    edges = [limit * 2.0**exponent * step for exponent in (-14, -13, 0, 118) for step in (0.996, 1, 1.005)]
    largest = torch.tensor([0, 1e-40, *edges, torch.finfo(BF16).max], device=backend.device)
    shape = torch.linspace(-1, 1, 64, device=backend.device).repeat(records.HEAD_SIZES[record] // 64)
    keys = (largest[:, None] * shape).to(BF16)
    assert torch.equal(appended(keys, record, codes), records.quantised(keys, codes))


@every_format
def test_every_value_under_one_scale_rounds_to_nearest_even(one_of_each, record, codes):
    values = torch.arange(-(2**15), 2**15, device=one_of_each.device).short().view(BF16)
    values = values[(values.abs() >= 2**-12) & (values.abs() <= 224)]
    size = records.HEAD_SIZES[record]
    keys = values.new_full((13, size // 64, 64), 224 if codes == FNUZ else 448)
    keys[:, :7, 1:] = torch.nn.functional.pad(values, (0, 13 * 7 * 63 - len(values))).view(13, 7, 63)
    keys = keys.flatten(1)
    assert torch.equal(appended(keys, record, codes), records.quantised(keys, codes))


@every_format
def test_nan_and_infinity_are_read_back_as_such(one_of_each, record, codes):
    keys = torch.ones(3, records.HEAD_SIZES[record], dtype=BF16, device=one_of_each.device)
    keys[:, 70] = keys.new_tensor([torch.nan, torch.inf, -torch.inf])
    read = records.dequantised(appended(keys, record, codes), codes).float()
    torch.testing.assert_close(read[0], keys[0].float(), rtol=0, atol=0, equal_nan=True)
    assert read[1:, 70].tolist() == [torch.inf, -torch.inf]
    assert (read[1:, 128:] == 1).all()
