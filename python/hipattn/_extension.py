"""Loads the compiled extension, which only works with the torch that it was built against."""

import importlib
from pathlib import Path

import torch

_REBUILD = (
    "Build it for this torch, from hipattn's source folder:\n"
    "    pip install setuptools ninja\n"
    "    pip install --force-reinstall --no-deps --no-cache-dir --no-build-isolation ."
)


def _load() -> None:
    # torch has no stable C++ ABI: another version may lack a symbol, or load well and then crash.
    record = Path(__file__).with_name("_built_against.txt")
    if record.is_file() and (built := record.read_text().strip()) != str(torch.__version__):
        raise ImportError(
            f"hipattn was built against torch {built}, but this is torch {torch.__version__}. {_REBUILD}"
        )
    try:
        importlib.import_module("hipattn._C")
    except ModuleNotFoundError:
        raise ImportError(f"hipattn in {record.parent} is not built for this Python. {_REBUILD}") from None
    except ImportError as error:
        # Two builds of torch may carry one version, as PyPI's and a distribution's do.
        if "undefined symbol" in str(error):
            raise ImportError(
                f"hipattn was built against another build of torch than {Path(torch.__file__).parent}, or "
                f"another GPU runtime. {_REBUILD}"
            ) from None
        raise ImportError(f"hipattn's extension does not load: {error}. {_REBUILD}") from None


_load()
