"""What the package's modules may import, and what importing the package changes."""

import ast
import graphlib
import json
import subprocess
import sys
from pathlib import Path

import pytest

import hipattn

ROOT = Path(hipattn.__file__).parent


def module_name(path):
    return ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__")


TREES = {module_name(path): ast.parse(path.read_text("utf-8")) for path in ROOT.rglob("*.py")}


def imported_names(tree):
    """Imports inside functions count."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "imports are absolute"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def imported_modules(tree):
    for name in imported_names(tree):
        module = name if name in TREES or name == "hipattn._C" else name.rpartition(".")[0]
        if module in TREES:
            yield module


def folder_of(module):
    """A module at the package's root counts as a folder of its own."""
    parts = module.split(".")
    return ".".join(parts[: 3 if "_ops" in parts else 2])


@pytest.mark.parametrize("group", [str, folder_of], ids=["modules", "folders"])
def test_imports_form_no_cycle(group):
    graph = graphlib.TopologicalSorter()
    for name, tree in TREES.items():
        graph.add(group(name), *{group(each) for each in imported_modules(tree)} - {group(name)})
    assert group("hipattn._cli") in list(graph.static_order())  # A cycle raises, and is listed.


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def defined_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield node.id if isinstance(node, ast.Name) else node.attr


NAMED_TUPLES = {"_asdict", "_field_defaults", "_fields", "_make", "_replace"}
TRANSFORMERS = {"_attn_implementation", "_is_stateful", "_supports_attention_backend"}
ENUMS = {"_member_map_", "_member_names_", "_value2member_map_"}
INTERPRETER = {"_args_from_interpreter_flags", "_run_module_as_main"}
DIFFUSERS = {"_AttentionBackendRegistry", "_flattened_mesh", "_ring_mesh", "_ulysses_mesh"}
VLLM = {"_k_scale", "_v_scale"}


def private_uses_of_torch(tree, own_names):
    """Any private attribute that the package does not define is taken to be torch's."""
    for name in imported_names(tree):
        if name.partition(".")[0] == "torch" and any(map(is_private, name.split("."))):
            yield name
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            owner = ast.unparse(node.value)
            if owner in ("torch.ops.hipattn", "_ops"):
                continue
            if owner.partition(".")[0] in ("torch", "Tensor") or node.attr not in own_names:
                yield ast.unparse(node)


def test_private_apis_of_torch_stay_in_compat():
    own_names = {name for tree in TREES.values() for name in defined_names(tree)}
    own_names |= NAMED_TUPLES | ENUMS | INTERPRETER | TRANSFORMERS | DIFFUSERS | VLLM
    uses = {name: list(private_uses_of_torch(tree, own_names)) for name, tree in TREES.items()}
    assert {"op._schema", "torch._assert_async", "torch.utils._pytree.tree_map_only"} <= {
        *uses["hipattn._compat.internals"]
    }
    assert {name: found for name, found in uses.items() if found and "._compat" not in name} == {}


WHAT_CHANGES = """
import json, sys, torch

def kernels():
    names = (name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::"))
    return {name: torch._C._dispatch_dump(name) for name in names}

def attributes():
    modules = {name: module for name, module in sys.modules.items() if name.partition(".")[0] == "torch"}
    owners = modules | {"Tensor": torch.Tensor, "Module": torch.nn.Module}
    return {f"{name}.{key}": value for name, owner in owners.items() for key, value in vars(owner).items()}

finders, modules, old_kernels, old_attributes = list(sys.meta_path), set(sys.modules), kernels(), attributes()
import hipattn
print(json.dumps({
    "finders": [repr(each) for each in sys.meta_path if each not in finders],
    "modules": sorted(name for name in sys.modules.keys() - modules if name.startswith("torch.")),
    "kernels": sorted(name for name, dump in kernels().items() if dump != old_kernels.get(name, dump)),
    "attributes": [key for key, value in attributes().items() if old_attributes.get(key, value) is not value],
}))
"""


def test_importing_changes_only_the_ops_that_a_patch_may_take():
    changes = json.loads(subprocess.check_output([sys.executable, "-c", WHAT_CHANGES]))
    assert (changes["finders"], changes["attributes"]) == ([], [])
    assert not {"torch._dynamo", "torch._inductor", "torch.distributed.tensor"} & {*changes["modules"]}
    assert changes["kernels"] == [
        "aten::_native_multi_head_attention",
        "aten::_transformer_encoder_layer_fwd",
        "aten::conv2d",
        "aten::conv2d.padding",
        "aten::scaled_dot_product_attention",
    ]
