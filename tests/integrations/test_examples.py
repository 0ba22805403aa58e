"""The examples and the benchmarks of models, run in this process to spare their imports."""

import json
import runpy

import pytest

from tests import PROJECT
from tests.integrations.model_helpers import import_optional

PRINTS = {
    "deepseek_layer": "Decoded 4 tokens of 2 sequences",
    "from_flash_attn": "137 tokens gave an output of shape [2, 100, 4, 64]",
    "patch_a_model": "1 taken  scaled_dot_product_attention",
    "transformers_generate": "Once upon a time",
}


@pytest.mark.parametrize("name", sorted(path.stem for path in (PROJECT / "examples").glob("*.py")))
def test_example(name, capsys):
    if name.startswith("transformers"):
        import_optional("transformers")
    runpy.run_path(str(PROJECT / "examples" / f"{name}.py"), run_name="__main__")
    assert PRINTS[name] in capsys.readouterr().out


def test_benchmark_of_models(monkeypatch, tmp_path):
    import_optional("timm")
    import_optional("transformers")
    monkeypatch.setattr("sys.argv", ["models.py", "--tiny", "--json", str(tmp_path / "times.json")])
    runpy.run_path(str(PROJECT / "benchmarks" / "models.py"), run_name="__main__")
    rows = json.loads((tmp_path / "times.json").read_text())["rows"]
    assert [row["model"] for row in rows if row["pass"] == "training"] == ["resnet50", "vit-b", "llama"]


def test_benchmark_of_sparse_models_memory(monkeypatch, capsys):
    if not import_optional("transformers").__version__.startswith(("5.26.", "5.27.")):
        pytest.skip("use_sparse_attention does not know this transformers")
    monkeypatch.setattr("sys.argv", ["sparse_model_memory.py", "--device=cpu", "--tiny", "--tokens=64"])
    runpy.run_path(str(PROJECT / "benchmarks" / "sparse_model_memory.py"), run_name="__main__")
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[1:]]
    ours, eager = ([float(row[-1]) for row in rows if name in row] for name in ("hipattn", "eager"))
    assert len(ours) == len(eager) == 3
    assert max(ours) < 11 and min(eager) > 20
