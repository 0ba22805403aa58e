"""Says why an import fails, as users may not know which flash_attn they have.

`from module import name` looks for a submodule last, if the module has a `__path__`. Each of ours has one, so
the finder here sees every missing name, and `hasattr` still works.
"""

import sys
import traceback
from importlib.util import find_spec
from typing import Any

_WHICH = "this flash_attn is not flash-attn itself, but its interface on hipattn's kernels"


class _LastFinder:
    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> None:
        # A probe by importlib.util.find_spec expects None. It reaches this through one more function.
        if name.startswith("flash_attn.") and traceback.extract_stack(limit=3)[0].name != "find_spec":
            raise ModuleNotFoundError(
                f"{name} is missing: {_WHICH}, and has only attention, bert_padding and the rotary embedding"
            )


if find_spec("hipattn") is None:
    raise ImportError(f"hipattn is not installed, and {_WHICH}. Run `pip install .` in hipattn's repository.")
sys.meta_path.append(_LastFinder())
