"""Gives a model's attention layers our classes.

`AttentionInterface` is called too late: by then a layer has made its scores, its mask and each head's keys.
"""

from typing import Any, NoReturn

import torch
import transformers
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as v4
from transformers.models.deepseek_v32 import modeling_deepseek_v32 as v32
from transformers.models.glm_moe_dsa import modeling_glm_moe_dsa as glm

from hipattn._integrations.transformers.deepseek.compressed import CompressedAttention
from hipattn._integrations.transformers.deepseek.inputs import read_inputs
from hipattn._integrations.transformers.deepseek.latent import LatentAttention
from hipattn._integrations.transformers.deepseek.layer import IMPLEMENTATION, refuse
from hipattn._integrations.transformers.deepseek.window import list_window


class SparseDeepseekV32Attention(LatentAttention, v32.DeepseekV32Attention):
    rotate_for_indexer = staticmethod(v32.apply_rotary_pos_emb)
    passes_list_on = False


class SparseGlmMoeDsaAttention(LatentAttention, glm.GlmMoeDsaAttention):
    rotate_for_indexer = staticmethod(glm.apply_rotary_pos_emb_interleave)
    passes_list_on = True


class SparseDeepseekV4Attention(CompressedAttention, v4.DeepseekV4Attention):
    pass


_MODELS = (v32.DeepseekV32Model, glm.GlmMoeDsaModel, v4.DeepseekV4Model)
_OUR_CLASS = {
    v32.DeepseekV32Attention: SparseDeepseekV32Attention,
    glm.GlmMoeDsaAttention: SparseGlmMoeDsaAttention,
    v4.DeepseekV4Attention: SparseDeepseekV4Attention,
}


def convert(model: torch.nn.Module) -> None:
    decoders: list[Any] = [each for each in model.modules() if isinstance(each, _MODELS)]
    if not decoders:
        refuse(f"{type(model).__name__}, which is none of transformers' DeepSeek V3.2, GLM-5 and DeepSeek V4")
    layers = [layer.self_attn for decoder in decoders for layer in decoder.layers]
    layers = [layer for layer in layers if type(layer) not in _OUR_CLASS.values()]
    for layer in layers:
        _check(layer)

    transformers.AttentionInterface.register(IMPLEMENTATION, _refuse_unconverted)
    transformers.AttentionMaskInterface.register(IMPLEMENTATION, list_window)
    for layer in layers:
        layer.__class__ = _OUR_CLASS[type(layer)]
        if "forward" in vars(layer):  # A `device_map` has wrapped the method of the class that it found.
            layer._old_forward = type(layer).forward.__get__(layer)
    for decoder in decoders:
        if not hasattr(decoder, "hipattn_hook"):
            decoder.hipattn_hook = decoder.register_forward_pre_hook(read_inputs, with_kwargs=True)
        decoder.set_attn_implementation(IMPLEMENTATION)


def _check(layer: Any) -> None:
    if type(layer) not in _OUR_CLASS:
        refuse(f"attention layers of the class {type(layer).__name__}")
    forward = getattr(layer, "_old_forward", layer.forward)
    if getattr(forward, "__func__", None) is not type(layer).forward:
        refuse("an attention layer whose forward has been replaced")
    if any(getattr(getattr(each, "_hf_hook", None), "offload", False) for each in layer.modules()):
        refuse("attention layers whose weights the device_map offloads")


def _refuse_unconverted(layer: torch.nn.Module, *args: Any, **kwargs: Any) -> NoReturn:
    raise ValueError(
        f'{type(layer).__name__} has the attention "{IMPLEMENTATION}", which only '
        "hipattn.use_sparse_attention(model) can set up: call it on this model"
    )
