"""Whatever is public must last, so nothing becomes so by accident or goes undocumented."""

import pkgutil
import re

import torch

import hipattn
from tests import PROJECT

DOCS = " ".join(page.read_text("utf-8") for page in (PROJECT / "docs").rglob("*.md"))
WORDS = set(re.findall(r"\w+", DOCS))


def public(names):
    return {name for name in names if not name.startswith("_")}


def test_the_package_shows_only_documented_names():
    modules = public(module.name for module in pkgutil.iter_modules(hipattn.__path__))
    assert public(dir(hipattn)) | modules == set(hipattn.__all__)
    inner = {name for module in modules for name in getattr(hipattn, module).__all__}
    assert {*hipattn.__all__, *inner} - WORDS == set()


def test_the_ops_take_only_documented_arguments():
    every_op = (name.partition("::") for name in torch._C._dispatch_get_all_op_names())
    ops = public(name for library, _, name in every_op if library == "hipattn")
    assert ops == {"conv1x1", "flash_attn", "indexer_scores", "sparse_attention"}
    for op in ops:
        schema = getattr(torch.ops.hipattn, op).default._schema
        assert public(each.name for each in schema.arguments) - WORDS == set()


def test_the_docs_link_to_files_and_headings_that_exist():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}

    broken = []
    for page in (*PROJECT.glob("*.md"), *(PROJECT / "docs").rglob("*.md")):
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []
