"""Pages of any size, and caches with any strides, packed or not."""

import pytest
import torch

import hipattn
from tests.ops.indexer.helpers import (
    BF16,
    F32,
    FN,
    FNUZ,
    assert_same,
    assert_scores,
    expected_topk,
    pack,
    usual_share,
)
from tests.ops.indexer.paged_helpers import (
    LAYOUTS,
    assert_voids,
    laid_out,
    make_call,
    make_paged,
    on_each_loader,
    results,
    with_page,
)


@on_each_loader
@pytest.mark.parametrize("page_size", [1, 2, 3, 24, 784])
@pytest.mark.parametrize("dtype", [BF16, FN], ids=str)
def test_page_sizes(backend, page_size, dtype):
    keys = max(page_size, 264)
    (q, pages, *rest), scales, _, expected = make_paged(backend, 2, page_size, dtype, keys=keys)
    scores = hipattn.paged_indexer_scores(q, pages, *rest, k_scale=scales)
    assert_scores(scores, expected)
    if dtype == FN:
        assert_same(hipattn.paged_indexer_scores(q, pack(pages, scales), *rest), scores)
        lists = hipattn.paged_indexer_topk(q, pack(pages, scales), *rest, 200)
        assert_same(lists, expected_topk(scores, expected.isfinite(), 200))


@on_each_loader
@pytest.mark.parametrize("dtype", [BF16, F32, FN], ids=str)
def test_any_strides_give_the_same_bits(backend, dtype):
    (q, pages, *rest), scales, _, expected = make_paged(backend, 1, 3, dtype, keys=72)
    scores = hipattn.paged_indexer_scores(q, pages, *rest, k_scale=scales)
    assert_scores(scores, expected)
    for layout in LAYOUTS:
        cache, k_scale = (laid_out(x, layout, backend) for x in (pages, scales[..., None]))
        assert_same(hipattn.paged_indexer_scores(q, cache, *rest, k_scale=k_scale[..., 0]), scores)


@on_each_loader
@pytest.mark.parametrize(
    ("dtype", "page_size", "head_size", "padding"),
    [
        (FN, 1, 128, 0),
        (FNUZ, 3, 128, 12),
        (FN, 72, 128, 0),
        (FN, 24, 100, 0),
        (FN, 3, 37, 1),
        (FN, 8, 256, 0),
    ],
    ids=str,
)
def test_a_packed_cache_with_any_strides_gives_the_same_bits(backend, dtype, page_size, head_size, padding):
    """With 72 keys to a page, a row ends at each word of some key. With 37 columns, scales span two rows."""
    (q, pages, *rest), scales, _, expected = make_paged(backend, 1, page_size, dtype, None, 72, head_size)
    scores = hipattn.paged_indexer_scores(q, pages, *rest, k_scale=scales)
    assert_scores(scores, expected)
    packed = pack(pages, scales, padding)
    for cache in (packed, *(laid_out(packed, layout, backend) for layout in LAYOUTS)):
        assert_same(hipattn.paged_indexer_scores(q, cache, *rest), scores)


@pytest.mark.parametrize("path", ["matrix", "scalar", "rocwmma"])
@pytest.mark.parametrize("is_fast", [False, True])
def test_every_kernel_takes_any_packed_cache(gpu, path, is_fast):
    (q, pages, *rest), scales, _, expected = make_paged(gpu, 2, 3, FN, keys=3000)
    plan = hipattn.explain(hipattn.paged_indexer_scores, q, pages, *rest)
    if "no rocWMMA" in plan.passed_over.get(path, ""):
        pytest.skip("this build has no rocWMMA kernel for the GPU")
    for layout in LAYOUTS:
        cache = laid_out(pack(pages, scales), layout, gpu)
        with hipattn.kernel_path(path):
            scores = hipattn.paged_indexer_scores(q, cache, *rest, use_fast_accum=is_fast)
        assert_scores(scores, expected, usual_share(q, is_fast))


@on_each_loader
def test_a_missing_page_of_a_strided_packed_cache_voids_its_sequence(backend):
    call = make_call(backend, 24, FN, keys=384, heads=2)
    good = results(call)
    for layout in ("padded rows", "odd rows"):
        strided = call | {"k_cache": laid_out(call["k_cache"], layout, backend)}
        assert_voids(1, with_page(strided, 1, 5, 2**31 - 1), good)


@pytest.mark.parametrize("backend", ["gfx942", "gfx1151"], indirect=True)
def test_only_scattered_pages_and_unaligned_scales_leave_the_pipeline(backend):
    (q, pages, *rest), scales, *_ = make_paged(backend, 1, 3, FN, keys=72)

    def is_pipelined(layout):
        cache = laid_out(pack(pages, scales), layout, backend)
        plan = hipattn.explain(hipattn.paged_indexer_scores, q, cache, *rest)
        assert plan.workspace_bytes == 0
        assert plan.kernel.startswith("Pipelined") or "packed pages" in plan.unsupported["pipelined"]
        return plan.kernel.startswith("Pipelined")

    assert set(filter(is_pipelined, LAYOUTS)) == {"padded pages", "one layer of three", "an offset of 4"}


@pytest.mark.usefixtures("fresh_compiler")
def test_one_graph_takes_a_slice_of_a_packed_cache_at_any_offset(one_of_each):
    (q, pages, *rest), scales, _, expected = make_paged(one_of_each, 2, 3, FN, keys=72)
    compiled = torch.compile(hipattn.paged_indexer_scores, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for offset in (4, 7):
            wider = torch.nn.functional.pad(pack(pages, scales), (offset, 12 - offset), value=255)
            assert_scores(compiled(q, wider[..., offset : offset + 132], *rest), expected)
