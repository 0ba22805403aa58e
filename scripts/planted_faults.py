"""Plants each fault in a copy of the kernels' source, and requires the tests to fail on the emulator."""

import argparse
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

PROJECT = Path(__file__).resolve().parents[1]
_TESTS_FAILED = 1  # pytest's exit status


class Fault(NamedTuple):
    file: str
    """In csrc/hip."""
    right: str
    wrong: str
    tests: str
    """A file of tests, and then what picks some from it. Any other test may catch the fault too."""


_LENGTHS = "ops/attention/test_forward.py test_lengths and "
_PIPELINE = "ops/attention/test_forward_pipeline.py test_head_sizes and gfx950 and 128-128"
_MASKS = "ops/attention/test_mask_map.py test_structured_masks and "
_STEPS = "ops/kv_cache/test_steps.py "

FAULTS = {
    "tail-predicate": Fault(
        "tile/tile_loader.h",
        "const bool exists = row < source.rows;",
        "const bool exists = true;",
        "contracts/test_memory.py test_beside_unmapped_pages and gfx1151 and end-attention",
    ),
    "store-predicate": Fault(
        "indexer/scores.h",
        "owned < kWaveKeys && key < out_keys",
        "owned < kWaveKeys",
        "ops/indexer/test_scores.py test_tails and gfx942",
    ),
    "attention-barrier": Fault(
        "attention/tiled_forward.h", "if (!is_last) workgroup_sync();", "", _LENGTHS + "gfx942"
    ),
    "dropped-wait": Fault(
        "attention/key_stages.h",
        "await_lds_loads();\n    if (MayGather",
        "if (MayGather",
        _PIPELINE,
    ),
    "map-claims-too-little": Fault(
        "attention/mask_map.h", "hides |= bits == hidden;", "", _MASKS + "filled-gfx942-right-padding"
    ),
    "earlier-runs": Fault(
        "attention/pipelined_forward.h",
        "if constexpr (kModifies) out_.scale(factors.of_row);",
        "",
        "ops/attention/test_mask_map.py test_a_later_run and filled-gfx942",
    ),
    "transposing-read": Fault(
        "tile/swizzled_tile.h", "8 * half + lane % 16 / 4", "8 * half + lane % 4", _PIPELINE
    ),
    "unaligned-row": Fault(
        "tile/unaligned_chunk.h",
        "is_odd != 0 ? last : 0",
        "0",
        "ops/attention/test_ragged_tiles.py test_rows_of_every_length and gfx1201",
    ),
    "backward-wait": Fault(
        "attention/direct_streams.h",
        "await_lds_loads();",
        "",
        "ops/attention/test_backward_pipeline.py test_causal_grouped and gfx950 and 128",
    ),
    "work-list-barrier": Fault(
        "attention/work_list.h",
        "    });\n    workgroup_sync();",
        "    });",
        _STEPS + "test_more_sequences_than_the_list and gfx942",
    ),
    "shared-partials": Fault(
        "attention/work_list.h",
        "entry.splits * entry.sequence.queries.span",
        "entry.sequence.queries.span",
        _STEPS + "test_decode_and_prefill and gfx942 and 16-bit",
    ),
    "decode-barrier": Fault(
        "attention/decode_forward.h",
        "lds_sync();",
        "",
        _STEPS + "test_decode_and_prefill and gfx1151 and 16-bit",
    ),
    "fp8-bias": Fault(
        "tile/fp8.h",
        "k128 = 0x58005800",
        "k128 = 0x5c005c00",
        "ops/kv_cache/test_fp8.py test_every_code and gfx1151 and decode and e4m3fnuz",
    ),
    "slot-past-the-end": Fault(
        "kv_cache/append.h",
        "number >= batch.key_capacity",
        "number > batch.key_capacity",
        "ops/kv_cache/test_slot_append.py test_tokens_go_to_their_slots and gfx942",
    ),
    "indexer-barrier": Fault(
        "indexer/scores_pipelined.h",
        "        }\n        workgroup_sync();",
        "        }",
        "ops/indexer/test_scores.py test_the_last_tokens_keep_their_bits and gfx942",
    ),
    "gathered-depth": Fault(
        "conv1x1/gather_loader.h",
        "if (!HIPATTN_RARELY(chunks_ < kChunks)) return;",
        "return;",
        "ops/conv1x1/test_forward.py test_persistent_workgroups and gfx942 and crop",
    ),
    "conv1x1-barrier": Fault(
        "conv1x1/general_gemm.h",
        "if constexpr (kStages == 1) workgroup_sync();",
        "",
        "ops/conv1x1/test_forward.py test_every_layout and gfx942",
    ),
    "conv1x1-stage": Fault(
        "conv1x1/pipelined_gemm.h",
        "char* stage = lds + stage_offset;",
        "char* stage = lds;",
        "ops/conv1x1/test_forward.py test_both_main_loops and gfx942",
    ),
    "conv1x1-epilogue-barrier": Fault(
        "conv1x1/epilogue.h", "lds_sync();", "", "ops/conv1x1/test_forward.py test_persistent and gfx942"
    ),
    "mfma-layout": Fault(
        "arch/mfma.h", "row / 4 * 8 + row % 4", "row % 4 * 8 + row / 4", _LENGTHS + "gfx942"
    ),
    "mfma-f32-layout": Fault(
        "arch/mfma_f32.h",
        ".read(row(0), column(0))",
        ".read(row(0) ^ 1, column(0))",
        "ops/conv1x1/test_forward.py test_other_types and float32 and gfx942",
    ),
    "gfx11-layout": Fault("arch/wmma.h", "row % 2 * 8 + row / 2", "row", _LENGTHS + "gfx1151"),
    "gfx12-layout": Fault(
        "arch/wmma.h",
        "read(row, lane_index() / 16 * 8)",
        "read(row, 8 - lane_index() / 16 * 8)",
        _LENGTHS + "gfx1201",
    ),
    "scalar-layout": Fault(
        "tile/scalar_product.h",
        "return lane % 8 + slot * 8;",
        "return lane / 4 + slot * 8;",
        _LENGTHS + "gfx1030",
    ),
    "empty-matrix-body": Fault(
        "arch/wmma.h",
        "return __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(bit_cast<Shorts>(a), bit_cast<Shorts>(b), sums);",
        "return sums;",
        "ops/indexer/test_scores.py test_tails and gfx1151",
    ),
    "32-bit-offset": Fault(
        "attention/args.h",
        "return batch * batch_stride + position",
        "return static_cast<int>(batch * batch_stride) + position",
        "ops/attention/test_layouts.py test_offsets_past and gfx942",
    ),
    "ignored-stride": Fault(
        "conv1x1/epilogue.h",
        "[filter * args_.bias_stride]",
        "[filter]",
        "ops/conv1x1/test_forward.py test_strided_weight_and_bias and gfx",
    ),
    "truncated-bf16": Fault(
        "arch/amd_lanes.h",
        "bits + 0x7fffU + (bits >> 16 & 1U)",
        "bits",
        "ops/conv1x1/test_forward.py test_other_types and bfloat16 and gfx942",
    ),
    "truncated-bf16-weights": Fault(
        "arch/amd_lanes.h",
        "bit_cast<uint32_t>(first) + 0x8000U, bit_cast<uint32_t>(second) + 0x8000U",
        "bit_cast<uint32_t>(first), bit_cast<uint32_t>(second)",
        "ops/attention/test_forward.py test_rounding_has_no_bias and gfx942",
    ),
}


@contextmanager
def _copy_of_package() -> Iterator[Path]:
    """Yields a folder for PYTHONPATH. Its hipattn is the installed one, with this checkout's kernels."""
    spec = importlib.util.find_spec("hipattn")
    if spec is None or spec.origin is None:
        sys.exit("hipattn is not installed: run `make planted-faults`")
    with tempfile.TemporaryDirectory() as folder:
        package = Path(folder, "hipattn")
        shutil.copytree(Path(spec.origin).parent, package, ignore=shutil.ignore_patterns("_csrc"))
        shutil.copytree(PROJECT / "csrc", package / "_csrc")
        yield Path(folder)


def _run_tests(faults: Iterable[Fault], folder: Path) -> subprocess.CompletedProcess[str]:
    """Only tests that CI runs count."""
    files, picks = zip(*(fault.tests.split(" ", 1) for fault in faults), strict=True)
    command = [sys.executable, "-m", "pytest", "-xq", "--tb=short", "-p", "no:cacheprovider"]
    command += ["-m", "not exhaustive", "-k", " or ".join(f"({pick})" for pick in picks)]
    command += sorted({f"tests/{file}" for file in files})
    environment = os.environ | {"PYTHONPATH": str(folder), "OMP_NUM_THREADS": "1"}
    return subprocess.run(command, cwd=PROJECT, env=environment, capture_output=True, text=True)


def _verdict(fault: Fault) -> tuple[bool, str]:
    """A fault is caught only if it compiles, and then a test fails."""
    with _copy_of_package() as folder:
        path = folder / "hipattn/_csrc/hip" / fault.file
        path.write_text(path.read_text().replace(fault.right, fault.wrong))
        result = _run_tests([fault], folder)
    if result.returncode == 0:
        return False, "MISSED"
    if result.returncode < 0:
        return True, "caught: the tests crash"
    if result.returncode != _TESTS_FAILED or "could not compile" in result.stdout:
        return False, f"the tests did not run:\n{result.stdout}{result.stderr}"
    failure = next(line for line in result.stdout.splitlines() if line.startswith("FAILED "))
    return True, "caught by " + failure.removeprefix("FAILED ").partition(" - ")[0]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="FAULT", help=f"by default all of {', '.join(FAULTS)}")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    options = parser.parse_args()
    names = options.names or list(FAULTS)
    if unknown := [name for name in names if name not in FAULTS]:
        parser.error(f"there is no fault {unknown[0]}")
    faults = [FAULTS[name] for name in names]
    with _copy_of_package() as folder:
        control = _run_tests(faults, folder)
    if control.returncode != 0:
        sys.exit(f"The tests don't pass even without a fault:\n{control.stdout}{control.stderr}")
    caught = 0
    with ThreadPoolExecutor(options.jobs) as pool:
        for name, (is_caught, verdict) in zip(names, pool.map(_verdict, faults), strict=True):
            caught += is_caught
            print(f"{name:24} {verdict}", flush=True)
    print(f"{caught} of {len(names)} caught")
    return 0 if caught == len(names) else 1


if __name__ == "__main__":
    sys.exit(main())
