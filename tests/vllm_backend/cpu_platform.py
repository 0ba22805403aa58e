"""Runs vLLM's GPU model runner on CPU tensors, with none of vLLM's compiled code.

Its Triton kernels, those of TRITON_ATTN among them, run in Triton's interpreter.
"""

import numpy
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import DeviceCapability

GFX942 = DeviceCapability(9, 4)


class Platform(CpuPlatform):
    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def get_device_capability(cls, device_id=0):
        return GFX942

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        """As on a GPU, the user's choice is validated. vLLM's CPU platform ignores it."""
        needs = attn_selector_config._asdict()
        if reasons := selected_backend.get_class().validate_configuration(device_capability=GFX942, **needs):
            raise ValueError(f"{selected_backend.name} is refused: {reasons}")
        return selected_backend.get_path()


# The worker's one compiled call, which binds it to a NUMA node.
torch.library.define("_C::init_cpu_memory_env", "(int[] nodes) -> ()")
torch.library.impl("_C::init_cpu_memory_env", "default", lambda nodes: None)

# TRITON_ATTN asks torch, to choose a tile.
torch.cuda.get_device_capability = lambda device=None: GFX942


def _typed_comparisons(builder, left, right, op, binary_op=InterpreterBuilder.binary_op):
    """The interpreter types a comparison as its operands, so that a broadcast one is refused as a mask."""
    result = binary_op(builder, left, right, op)
    if result.data.dtype == numpy.bool_:
        result.dtype = tl.int1
    return result


InterpreterBuilder.binary_op = _typed_comparisons
