"""`use_sparse_attention`. Nothing imports transformers until it is called."""

from typing import TypeVar

import torch

Model = TypeVar("Model", bound=torch.nn.Module)

# Our layers replace the models' own, and would miss a change to them with no error. So a release is served
# only once tests/integrations/test_transformers_sparse.py has passed on it.
_RELEASES = ("5.26", "5.27")


def use_sparse_attention(model: Model) -> Model:
    """Has transformers' DeepSeek V3.2, GLM-5 or DeepSeek V4 run `indexer_topk` and `sparse_attention`.

    It changes `model` in place, leaves its weights alone, and returns it. `model.set_attn_implementation`
    switches back.
    """
    try:
        import transformers
    except ImportError as error:
        raise ImportError("hipattn.use_sparse_attention needs transformers: install it") from error
    if ".".join(transformers.__version__.split(".")[:2]) not in _RELEASES:
        raise NotImplementedError(
            f"hipattn.use_sparse_attention knows the models of transformers {' and '.join(_RELEASES)}, but "
            f'this is {transformers.__version__}. Install one of those, or use attn_implementation="hipattn".'
        )
    from hipattn._integrations.transformers.deepseek.convert import convert

    convert(model)
    return model
