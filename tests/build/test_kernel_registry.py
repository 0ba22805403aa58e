"""Every kernel that a plan names is in a GPU build.

The emulator compiles whatever it is asked for, so no other test without a GPU reads the `.hip` files' lists.
"""

import contextlib
import itertools
import os
import re
import shlex
import subprocess
from functools import partial

import pytest
import torch

import hipattn
from hipattn._cli import tune_calls, tuning_file
from tests import PROJECT
from tests.cli.tuning_helpers import place_of

CSRC = PROJECT / "csrc"
FLOATS = (torch.float16, torch.bfloat16, torch.float32)
FP8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)

# Takes the place of runtime/kernel_set.h, and prints the names without compiling any body.
PRINTING_SET = """
namespace hipattn::kernels {
template <int...> struct Ints {};
template <bool If, class A, class B> using Choose = std::conditional_t<If, A, B>;
template <template <DType, KernelPath, int, int> class, DType Type, KernelPath Path, class Sizes,
          class Variants = Ints<0>>
struct KernelSet {
  explicit KernelSet(const char* body) { print(body, Sizes{}, Variants{}); }
  template <int... Size, int... Variant>
  static void print(const char* body, Ints<Size...>, Ints<Variant...>) {
    for (int size : std::initializer_list<int>{Size...})
      for (int variant : {Variant...}) std::puts(name_of({"", body, Type, Path, size, variant}).c_str());
  }
};
}
int main() {}
"""


@pytest.fixture(scope="module")
def registered(tmp_path_factory):
    headers = [CSRC / "host/common/device.cpp", *CSRC.glob("hip/*/*tiles.h"), *CSRC.glob("hopper/*/tiles.h")]
    source = "#include <cstdio>\n" + "".join(f'#include "{header}"\n' for header in headers) + PRINTING_SET
    lists = [path for path in CSRC.glob("hip/*/*.h*") if path.parent.name != "runtime"]
    lists += [path for path in CSRC.glob("hopper/*/*.hip") if "KernelSet<" in path.read_text()]
    for path in sorted(lists, key=lambda path: path.suffix):
        text = re.sub(r"^#.*", "", path.read_text(), flags=re.MULTILINE)
        if path.suffix == ".h" and "KernelSet<" not in text:
            continue
        for body in re.findall(r"KernelSet<(\w+)", text):
            source += f"template <hipattn::DType, hipattn::KernelPath, int, int> struct {body};\n"
        if path.suffix == ".hip":
            text = text.replace(
                "hipattn::kernels {", f"hipattn::kernels::{'_'.join(path.parts[-3:-1])}_{path.stem} {{"
            )
        source += text
    program = tmp_path_factory.mktemp("registry") / "list"
    flags = ["-std=c++17", f"-I{CSRC}", f"-I{CSRC / 'include'}", "-xc++", "-", "-o", program]
    subprocess.run([*shlex.split(os.environ.get("CXX", "g++")), *flags], input=source, text=True, check=True)
    return set(subprocess.check_output(program, text=True).splitlines())


def with_backward(function, *operands, **options):
    def run():
        leaves = [operand.detach().requires_grad_() for operand in operands]
        out = function(*leaves, **options)
        torch.autograd.grad(out, leaves, torch.empty_like(out))

    return run


def attention_calls(empty):
    def biased(q, k, mask, sinks):
        return torch.ops.hipattn.flash_attn(q, k, k, mask, sinks=sinks)[0]

    for dtype, size in itertools.product(FLOATS, (32, 64, 96, 128, 192, 256, 512)):
        # Enough rows to fill a device, and then few enough to split the keys.
        many, one, keys = (
            empty(*shape, size, dtype=dtype) for shape in ((2, 512, 96), (1, 1, 1), (1, 512, 1))
        )
        yield with_backward(hipattn.flash_attn_func, many, many, many)
        yield with_backward(hipattn.flash_attn_func, many, many, many, softcap=30.0)
        yield with_backward(biased, many, many, empty(512, 512, dtype=dtype), empty(96, dtype=dtype))
        yield with_backward(biased, one, keys, empty(512), empty(1))
        yield lambda q=one, k=keys: hipattn.flash_attn_with_kvcache(q, k, k, q, q, cache_seqlens=0)


def serving_calls(empty):
    lengths, offsets, table = (empty(*size, dtype=torch.int32) for size in ((2,), (3,), (2, 1024)))
    paged = {"seqused_k": lengths, "block_table": table}
    types = [*zip(FLOATS, FLOATS, strict=True), *itertools.product(FLOATS[:2], FP8)]
    for (dtype, stored), size in itertools.product(types, (32, 64, 96, 128, 192, 256, 512)):
        cache = empty(2, 512, 1, size, dtype=stored)
        # Decode, a mixed batch, and enough rows to fill a device.
        for q in (empty(2, tokens, 4, size, dtype=dtype) for tokens in (1, 20, 2**14)):
            cached = partial(hipattn.flash_attn_with_kvcache, q, cache, cache, cache_seqlens=lengths)
            packed = partial(hipattn.flash_attn_varlen_func, q.flatten(0, 1), cache, cache, offsets, **paged)
            yield from (cached, partial(cached, block_table=table), partial(cached, num_splits=1))
            yield from (partial(cached, softcap=30.0, num_splits=splits) for splits in (0, 1))
            yield from (packed, partial(packed, dropout_p=0.5), partial(packed, num_splits=1))
        new = empty(2, 1, size, dtype=dtype)
        yield partial(hipattn.append_kv_cache, new, new, cache, torch.empty_like(cache), lengths)


def conv1x1_calls(empty):
    for dtype, (side, filters) in itertools.product(FLOATS, ((4, 8), (4, 256), (256, 256))):
        image, weight = empty(1, 64, side, 2 * side, dtype=dtype), empty(filters, 128, dtype=dtype)
        images = (image, image[..., ::2], image.view(1, side, -1, 64).movedim(3, 1))
        for x, w in itertools.product(images, (weight[:, :64], weight[:, ::2])):
            yield with_backward(hipattn.conv1x1, x, w, empty(filters, dtype=dtype))


def indexer_calls(empty):
    types = [*zip(FLOATS, FLOATS, strict=True), *itertools.product(FP8, FP8)]
    for (q_type, k_type), size, rounds in itertools.product(types, (64, 128, 256), (False, True)):
        operands = (empty(3, 64, size, dtype=q_type), empty(70, size, dtype=k_type), empty(3, 64))
        options = {"round_to_half": rounds, "use_fast_accum": rounds}
        yield lambda x=operands, options=options: hipattn.indexer_topk(*x, 8, **options)
    q, pages, table = empty(1, 1, 2, 64), empty(2, 4, 64), empty(1, 2, dtype=torch.int32)
    yield lambda: hipattn.paged_indexer_scores(q, pages, empty(1, 1, 2), table, table[:, 0])
    for dtype in FLOATS:
        operands = (empty(1, 1, 2, 64, dtype=dtype), empty(1, 9, 64, dtype=dtype), empty(1, 1, 2))
        yield with_backward(hipattn.indexer_scores, *operands)
        yield with_backward(hipattn.sparse_indexer_scores, *operands, indices=table[None])


def merge_calls(empty):
    for types in itertools.product(FLOATS, FLOATS):
        parts = [x for dtype in types for x in (empty(3, 2, 8, dtype=dtype), empty(2, 3))]
        yield lambda parts=parts: hipattn.merge_attention(*parts)


def rotary_calls(empty):
    for dtype in FLOATS:
        yield partial(hipattn.apply_rotary, empty(1, 3, 2, 8, dtype=dtype), empty(3, 4), empty(3, 4))


def sparse_calls(empty):
    def attend(q, k, sinks):
        return hipattn.sparse_attention(q, k, k[..., :128], indices, sinks=sinks)

    indices = empty(1, 1, 512, dtype=torch.int32)
    for dtype, size, heads in itertools.product(FLOATS, (192, 576), (1, 128)):
        q, k = (empty(1, *shape, size, dtype=dtype) for shape in ((1, heads), (9, 1)))
        yield with_backward(attend, q, k, empty(heads))
    for (size, record), codes, heads in itertools.product(((576, 656), (512, 584)), FP8, (1, 128)):
        q, cache = empty(1, 1, heads, size, dtype=torch.bfloat16), empty(2, 64, 1, record, dtype=codes)
        arguments = q, cache, None, None, 512, None
        yield partial(hipattn.flash_mla_with_kvcache, *arguments, is_fp8_kvcache=True, indices=indices)
        yield partial(hipattn.append_mla_cache, q[0, 0], cache, indices[0, 0, :1])


@pytest.mark.core
@pytest.mark.parametrize(
    "calls",
    [attention_calls, serving_calls, conv1x1_calls, indexer_calls, merge_calls, rotary_calls, sparse_calls],
)
def test_plans_name_only_kernels_that_are_built(kernel_backend, registered, calls):
    def empty(*size, dtype=torch.float32):
        return torch.empty(size, dtype=dtype, device=kernel_backend.device)

    named = set()
    for call, path in itertools.product(calls(empty), (kernel_backend.path, "scalar", "rocwmma")):
        # Not every op, type and target has the last path.
        refusal = contextlib.suppress(RuntimeError) if path == "rocwmma" else contextlib.nullcontext()
        with refusal, hipattn.kernel_path(path):
            first = hipattn.explain(call)
            named |= {launch.kernel for plan in (first, *first.later_calls) for launch in plan.launches}
    assert named
    assert named <= registered
    if calls is serving_calls and kernel_backend.name == "gfx942":
        for_caches = re.compile(r"AttentionForward<.*, [4-8]>|AttentionMerge<.*, 1>|AttentionWorkList.*")
        assert named >= set(filter(for_caches.fullmatch, registered)), "these are built in vain"
    if calls is sparse_calls and kernel_backend.name == "gfx942":
        assert named >= {name for name in registered if name.startswith("Sparse")}, "these are built in vain"


@pytest.mark.parametrize("kernel_backend", ["gfx942", "gfx1151", "gpu"], indirect=True)
def test_tuned_plans_name_only_kernels_that_are_built(kernel_backend, registered, tuning_path):
    def empty(*size, dtype=torch.float32):
        return torch.empty(size, dtype=dtype, device=kernel_backend.device)

    def kernels_named():
        plans = [hipattn.explain(call) for calls in (attention_calls, conv1x1_calls) for call in calls(empty)]
        return {x.kernel for first in plans for plan in (first, *first.later_calls) for x in plan.launches}

    place = place_of(kernel_backend)
    choices = tune_calls.choices_for(place)
    if not choices:
        pytest.skip("needs matrix units")
    named = set()
    for candidate in ("short", "no-wgmma", "alternative"):
        tuning_file.save(place, {each.name: candidate for each in choices if candidate in each.candidates})
        named |= kernels_named()
    assert named <= registered
    assert any(re.fullmatch(r"AttentionForward<.*, 2>", name) for name in named)
    special = re.compile(r"Attention\w+<.*, [23]>")  # the alternative and score-mod variants
    if kernel_backend.name == "gfx942":
        assert named >= set(filter(special.fullmatch, registered)), "these are built in vain"
