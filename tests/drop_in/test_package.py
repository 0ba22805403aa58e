import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
import sys

import pytest
import torch

import hipattn
from tests import PROJECT
from tests.integrations.model_helpers import import_optional


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("drop-in")
    source = shutil.copytree(PROJECT / "drop-in", folder / "source")
    pip = [sys.executable, "-m", "pip", "install", "--no-build-isolation", "--no-index"]
    subprocess.run([*pip, "--target", folder / "site", source], check=True)
    return folder / "site"


def test_the_metadata_says_what_it_is(installed, flash_attn):
    (own,) = importlib.metadata.distributions(name="flash-attn", path=[str(installed)])
    assert own.version == f"{flash_attn.__version__}+hipattn"
    assert own.metadata["Summary"].startswith("Not flash-attn itself")


def test_without_hipattn_the_import_says_what_to_install(installed):
    command = [sys.executable, "-S", "-E", "-c", "import flash_attn"]
    result = subprocess.run(command, cwd=installed, capture_output=True, text=True)
    assert "ImportError: hipattn is not installed" in result.stderr


def test_transformers_and_diffusers_give_torchs_results_through_our_ops(installed):
    for library in ("transformers", "diffusers"):
        import_optional(library)
    path = os.pathsep.join([str(installed), *filter(None, [os.environ.get("PYTHONPATH")])])
    command = [sys.executable, "-m", f"{__package__}.programs"]
    assert subprocess.run(command, cwd=PROJECT, env={**os.environ, "PYTHONPATH": path}).returncode == 0


@pytest.mark.parametrize(
    ("statement", "name"),
    [
        ("from flash_attn import flash_attn_unpadded_func", "flash_attn_unpadded_func"),
        ("from flash_attn.flash_attn_interface import FlashAttnFunc", "flash_attn_interface.FlashAttnFunc"),
        ("from flash_attn.bert_padding import IndexFirstAxis", "bert_padding.IndexFirstAxis"),
        ("from flash_attn.modules.mha import MHA", "modules"),
        ("import flash_attn.ops.triton.layer_norm", "ops.triton.layer_norm"),
    ],
)
def test_a_missing_name_says_which_package_this_is(flash_attn, statement, name):
    with pytest.raises(ImportError, match=rf"flash_attn\.{name} is missing: .* on hipattn's kernels"):
        exec(statement)


def test_probes_for_missing_names_get_an_answer(flash_attn):
    assert not hasattr(flash_attn.flash_attn_interface, "flash_attn_cuda")
    for name in ("cute", "losses", "ops.triton.layer_norm"):
        assert importlib.util.find_spec(f"flash_attn.{name}") is None


def test_rows_of_several_samples_are_unpadded_as_sequences(flash_attn):
    padding, states = flash_attn.bert_padding, torch.arange(10.0).view(2, 5, 1).requires_grad_()
    lengths = torch.tensor([[2, 1, 0, 0, 0], [4, 1, 0, 0, 0]])
    tokens, indices, offsets, longest = padding.unpad_input_for_concatenated_sequences(states, lengths)
    assert tokens.flatten().tolist() == indices.tolist() == [0, 1, 2, 5, 6, 7, 8, 9]
    assert (offsets.tolist(), offsets.dtype, longest) == ([0, 2, 3, 7, 8], torch.int32, 4)
    assert padding.index_put_first_axis(tokens, indices, 11).flatten().tolist() == [
        0,
        1,
        2,
        0,
        0,
        5,
        6,
        7,
        8,
        9,
        0,
    ]
    chosen, whole = padding.index_first_axis_residual(states, torch.tensor([1]))
    (chosen.sum() + whole.sum()).backward()
    assert states.grad[:, 0, 0].tolist() == [1, 2]
    assert padding.pad_input is hipattn.bert_padding.pad_input
