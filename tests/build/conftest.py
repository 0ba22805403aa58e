import os
import shutil

import pytest


@pytest.fixture
def hipcc():
    return shutil.which(os.environ.get("HIPCC", "hipcc")) or pytest.skip("needs hipcc")
