"""Which calls take Hopper's own kernels."""

import pytest
import torch

from hipattn import _C
from tests.contracts.helpers import F32, every_op_with_products, plans_of, tensors_of
from tests.contracts.properties.samples import sample

PERSISTENT_ATTENTION = ["HopperAttentionForward", "HopperAttentionBackward", "HopperAttentionBackward"]


@pytest.mark.parametrize(
    ("op", "bodies"),
    [
        ("tall-attention", PERSISTENT_ATTENTION),
        ("tall-varlen", PERSISTENT_ATTENTION),
        ("paged-varlen", []),  # it has a work list
        ("paged-kv-cache", ["HopperCompactForward"]),
        ("large-conv1x1", ["HopperConv1x1"] * 2),
        ("indexer", ["HopperIndexerScores"] * 2),
        ("paged-indexer", ["HopperIndexerScores"] * 2),
        ("packed-indexer", ["HopperIndexerScores"] * 2),
    ],
)
@pytest.mark.parametrize("gpu", ["gpu"], indirect=True)
def test_the_samples_meet_hoppers_own_kernels(gpu, op, bodies):
    if _C.gpu_device(torch.cuda.current_device())["target"] != "sm_90" or "sm_90" not in _C.TARGETS:
        pytest.skip("needs Hopper")
    case = sample(op, gpu)
    kernels = [launch.kernel for plan in plans_of(case.run, tensors_of(case)) for launch in plan.launches]
    assert [kernel.split("<")[0] for kernel in kernels if kernel.startswith("Hopper")] == bodies


@every_op_with_products
@pytest.mark.parametrize("gpu", ["gpu-portable"], indirect=True)
def test_the_portable_path_takes_none_of_hoppers_kernels(gpu, op):
    case = sample(op, gpu)
    kernels = [launch.kernel for plan in plans_of(case.run, tensors_of(case)) for launch in plan.launches]
    assert any(", matrix, " in kernel for kernel in kernels) or case.dtype == F32
    assert not any("Hopper" in kernel for kernel in kernels)
