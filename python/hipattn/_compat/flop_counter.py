"""Imports torch's registry of FLOP formulas without its warning that Triton is missing, as on Windows."""

import logging

_logger = logging.getLogger("torch.utils.flop_counter")
_was_disabled, _logger.disabled = _logger.disabled, True
from torch.utils.flop_counter import register_flop_formula as register_flop_formula  # noqa: E402

_logger.disabled = _was_disabled
