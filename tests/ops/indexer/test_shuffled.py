"""Pages in aiter's order."""

import pytest
import torch

import hipattn
from tests.ops.indexer.helpers import BF16, FN, FNUZ, assert_same, assert_scores, pack, shuffle
from tests.ops.indexer.paged_helpers import (
    LAYOUTS,
    assert_voids,
    laid_out,
    make_paged,
    on_each_loader,
    results,
    with_page,
)


def test_the_helper_puts_each_byte_where_vllm_does():
    pages = torch.randint(256, (1, 64, 128), dtype=torch.uint8)
    token, column = torch.arange(64)[:, None], torch.arange(128)
    byte = token // 16 * 2048 + column // 16 * 256 + token % 16 * 16 + column % 16
    assert_same(shuffle(pages).flatten()[byte], pages[0])


@pytest.mark.parametrize("dtype", [FN, FNUZ], ids=str)
def test_shuffled_pages_give_the_same_bits(backend, dtype):
    (q, pages, *rest), scales, _, expected = make_paged(backend, 2, 64, dtype, keys=320)
    cache = pack(shuffle(pages), scales)
    scores = hipattn.paged_indexer_scores(q, cache, *rest, shuffled=True)
    assert_scores(scores, expected)
    assert_same(scores, hipattn.paged_indexer_scores(q, pack(pages, scales), *rest))
    lists = hipattn.paged_indexer_topk(q, cache, *rest, 40, shuffled=True)
    assert_same(lists, hipattn.paged_indexer_topk(q, pack(pages, scales), *rest, 40))


@on_each_loader
@pytest.mark.parametrize(
    ("k_dtype", "page_size", "head_size", "padding"),
    [(FN, 48, 128, 0), (FNUZ, 16, 16, 1), (FNUZ, 48, 80, 12), (FN, 16, 256, 0)],
    ids=str,
)
def test_either_form_with_any_strides(backend, k_dtype, page_size, head_size, padding):
    (q, pages, *rest), scales, _, expected = make_paged(backend, 1, page_size, FNUZ, k_dtype, 48, head_size)
    scores = hipattn.paged_indexer_scores(q, pages, *rest, k_scale=scales)
    assert_scores(scores, expected)
    forms = (shuffle(pages), scales), (pack(shuffle(pages), scales, padding).view(k_dtype), None)
    for whole, k_scale in forms:
        for cache in (whole, *(laid_out(whole, layout, backend) for layout in LAYOUTS)):
            assert_same(hipattn.paged_indexer_scores(q, cache, *rest, k_scale=k_scale, shuffled=True), scores)


@on_each_loader
@pytest.mark.parametrize("layout", ["one layer of three", "odd rows"])
def test_a_missing_page_voids_its_sequence(backend, layout):
    (q, pages, weights, table, lengths), scales, *_ = make_paged(backend, 1, 16, FN, keys=48)
    cache = laid_out(pack(shuffle(pages), scales), layout, backend)
    call = {"q": q, "k_cache": cache, "weights": weights, "block_table": table, "seqlens_k": lengths}
    call["shuffled"] = True
    assert_voids(0, with_page(call, 0, 1, -1), results(call))


@pytest.mark.parametrize("backend", ["gfx942", "gfx1151", "gpu"], indirect=True)
def test_contiguous_pages_take_the_pipeline(backend):
    """On Hopper too, whose own kernel would take these pages unshuffled."""
    (q, pages, *rest), scales, *_ = make_paged(backend, 1, 16, FN, keys=48)

    def plan_for(cache, **options):
        options.update(shuffled=True, use_fast_accum=True)
        return hipattn.explain(hipattn.paged_indexer_scores, q, cache, *rest, **options)

    plan = plan_for(pack(pages, scales))
    if plan.path != "matrix":
        pytest.skip("needs matrix units")
    assert plan.kernel.startswith("Pipelined")
    scattered = plan_for(laid_out(pages, "padded rows", backend), k_scale=scales)
    assert scattered.unsupported == {"pipelined": "shuffled pages that are not contiguous"}


@pytest.mark.parametrize(
    ("dtype", "page_size", "head_size", "message"),
    [
        (FN, 1, 128, "the page size of a shuffled k_cache must be a multiple of 16, but is 1"),
        (FN, 24, 128, "the page size of a shuffled k_cache must be a multiple of 16, but is 24"),
        (FN, 16, 72, "the head size of a shuffled k_cache must be a multiple of 16, but is 72"),
        (BF16, 16, 128, "a shuffled k_cache must hold fp8 keys, but is .*bfloat16"),
    ],
    ids=lambda x: str(x)[:16],
)
def test_what_the_layout_can_not_hold_is_refused(one_of_each, dtype, page_size, head_size, message):
    inputs, *_ = make_paged(one_of_each, 1, page_size, dtype, None, 48, head_size)
    with pytest.raises(ValueError, match=message):
        hipattn.paged_indexer_scores(*inputs, shuffled=True)


@pytest.mark.usefixtures("fresh_compiler")
def test_compiles(one_of_each):
    (q, pages, *rest), scales, _, expected = make_paged(one_of_each, 2, 32, FN, keys=96)
    compiled = torch.compile(hipattn.paged_indexer_scores, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_scores(compiled(q, pack(shuffle(pages), scales), *rest, shuffled=True), expected)
