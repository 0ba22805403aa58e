"""`register_transformers`. Nothing imports transformers until it is called."""

import inspect


def register_transformers() -> None:
    """Makes `attn_implementation="hipattn"` available to transformers' models."""
    try:
        import transformers
        from transformers.masking_utils import sdpa_mask
    except ImportError as error:
        raise ImportError("hipattn.register_transformers needs transformers 5: install it") from error
    if "q_offset" not in inspect.signature(sdpa_mask).parameters:
        raise ImportError(
            f"transformers {transformers.__version__} has an older mask interface than hipattn needs. "
            'Upgrade it, or use attn_implementation="sdpa" under hipattn.patch().'
        )
    from hipattn._integrations.transformers.attention import attend
    from hipattn._integrations.transformers.batching import adapt_continuous_batching
    from hipattn._integrations.transformers.masks import make_mask
    from hipattn._integrations.transformers.models import watch_models

    watch_models()
    adapt_continuous_batching()
    transformers.AttentionInterface.register("hipattn", attend)
    transformers.AttentionMaskInterface.register("hipattn", make_mask)
