"""Saved choices reach the plans, and a file that can't be trusted gives the defaults."""

import os
import subprocess
import sys
import threading
import warnings

import pytest
import torch
from torch._dynamo.utils import counters

import hipattn
from hipattn import _C, _tuning
from hipattn._cli import saving, tuning_file
from hipattn.testing import emulate
from tests.cli.tuning_helpers import compute_units, device_of, kernels_of, place_of, shrink

SHORT = {"forward-128-bf16": "short"}
GENERAL = "AttentionForward<bf16, matrix, 128, 0>"
PLAIN = "AttentionForward<bf16, matrix, 128, 1>"

on_each = pytest.mark.parametrize("backend", ["gfx942", "gpu"], indirect=True)


def files_beside(path):
    """Other than its lock."""
    return [name for name in os.listdir(path.parent) if name not in (path.name, f".{path.name}.lock")]


def forward_kernel(device="cpu", *, size=128, dtype=torch.bfloat16, length=1024, **options):
    q = torch.empty(1, length, 128, size, dtype=dtype, device=device)
    return hipattn.explain(hipattn.flash_attn_func, q, q, q, **options).kernel


@pytest.fixture
def gfx942():
    with emulate("gfx942"):
        yield


@pytest.fixture
def tunable(backend, tuning_path):
    if not _C.tuning_choices(place_of(backend)):
        pytest.skip("needs matrix units")


@pytest.fixture
def warned(capfd):
    """Lists the warnings so far. torch prints one if Python does not stand directly behind the call."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield lambda: [str(each.message) for each in caught] + capfd.readouterr().err.splitlines()


@on_each
def test_a_choice_serves_only_calls_like_those_that_were_timed(backend, tunable, warned):
    others = [{"size": 64}, {"dtype": torch.float16}, {"length": 1}, {"softcap": 30.0}]
    before = [forward_kernel(backend.device, **options) for options in others]
    assert forward_kernel(backend.device) in (PLAIN, "HopperAttentionForward<bf16, matrix, 128, 2>")
    tuning_file.save(place_of(backend), {"forward-128-bf16": "alternative"})
    assert forward_kernel(backend.device) == "AttentionForward<bf16, matrix, 128, 2>"
    assert [forward_kernel(backend.device, **options) for options in others] == before
    with hipattn.kernel_path("scalar"):
        assert forward_kernel(backend.device) == "AttentionForward<bf16, scalar, 128, 0>"
    assert warned() == []


@on_each
def test_a_forced_path_wins_over_a_saved_one(backend, tunable):
    operands = [backend.randn(*size, dtype=torch.bfloat16) for size in ((16, 64, 128), (300, 128), (16, 64))]
    tuning_file.save(place_of(backend), {"indexer-128-bf16": "rocwmma"})
    has_rocwmma = device_of(backend)["has_rocwmma"]
    assert hipattn.explain(hipattn.indexer_scores, *operands).path == ("rocwmma" if has_rocwmma else "matrix")
    tuned = hipattn.indexer_scores(*operands)
    with hipattn.kernel_path("matrix"):
        assert hipattn.explain(hipattn.indexer_scores, *operands).path == "matrix"
        torch.testing.assert_close(
            hipattn.indexer_scores(*operands), tuned, rtol=0, atol=4e-4 * tuned.abs().max().item()
        )


def test_the_emulator_ignores_what_a_gpu_of_its_target_saved(gfx942, tuning_path, warned):
    tuning_file.save(None, SHORT)
    tuning_path.write_text(tuning_path.read_text().replace("emulator", "AMD Instinct MI300X"))
    assert (forward_kernel(), warned()) == (PLAIN, [])


def test_other_devices_and_builds_keep_their_entries(gfx942, tuning_path, warned):
    tuning_file.save(None, {"forward-128-bf16": "alternative"})
    title, own = tuning_path.read_text().splitlines()
    key, digest, choices = own.split(" | ")
    assert (title, key, choices) == (
        "hipattn tuning 1",
        "gfx942, 304 units, emulator",
        "forward-128-bf16=alternative",
    )
    others = [own.replace(digest, "123abc"), "gfx1300, 8 units, Unheard Of | 5 | new-choice=new"]
    tuning_path.write_text("\n".join([title, own, others[0], "damage", others[1], ""]))

    with emulate("gfx1201"):
        tuning_file.save(None, {})
    tuning_file.save(None, SHORT)
    lines = tuning_path.read_text().splitlines()
    assert lines[:5] == [title, own.replace("alternative", "short"), others[0], "damage", others[1]]
    assert [line.split(",")[0] for line in lines[5:]] == ["gfx1201"]
    assert forward_kernel() == GENERAL
    with emulate("gfx1201"):
        assert forward_kernel() == PLAIN
    assert warned() == []
    assert files_beside(tuning_path) == []


def with_other_digest(saved):
    key, _, choices = saved.split(b"|")
    return key + b"| 123abc |" + choices


SPOILED = {
    "other-tiles": (with_other_digest, "another build"),
    "cut-short": (lambda saved: saved[: saved.rindex(b"|")], "damaged in line 2"),
    "no-candidate": (lambda saved: saved.replace(b"=short", b""), "damaged in line 2"),
    "unknown-candidate": (lambda saved: saved.replace(b"=short", b"=rocwmma"), "unknown choice"),
    "unknown-choice": (lambda saved: saved.replace(b"-128", b"-100"), "unknown choice"),
}
FOREIGN = {
    "newer-format": (lambda saved: saved.replace(b"tuning 1", b"tuning 2"), "another version"),
    "binary": (lambda saved: bytes(range(255, -1, -1)), "does not start with"),
    "notes": (lambda saved: b"# shopping\nmilk\n", "does not start with"),
    "utf-16": (lambda saved: saved.decode().encode("utf-16"), "in UTF-8"),
    "huge": (lambda saved: saved + b"\n" * 2**20, "too large"),
}


@on_each
@pytest.mark.parametrize("kind", SPOILED | FOREIGN)
def test_a_bad_file_gives_the_defaults_and_one_warning_and_is_not_lost(
    backend, tunable, tuning_path, warned, kind
):
    spoil, reason = (SPOILED | FOREIGN)[kind]
    default = forward_kernel(backend.device)
    tuning_file.save(place_of(backend), SHORT)
    spoiled = spoil(tuning_path.read_bytes())
    tuning_path.write_bytes(spoiled)
    assert [forward_kernel(backend.device) for _ in range(2)] == [default] * 2
    (warning,) = warned()
    assert all(part in warning for part in (reason, str(tuning_path), "python -m hipattn tune"))
    assert reason in tuning_file.describe(place_of(backend))

    if kind in FOREIGN:
        with pytest.raises(saving.Refused, match=reason):
            tuning_file.save(place_of(backend), SHORT)
        assert tuning_path.read_bytes() == spoiled
    else:
        tuning_file.save(place_of(backend), SHORT)
        assert forward_kernel(backend.device) == GENERAL
        assert all(line in tuning_path.read_bytes() for line in spoiled.splitlines())


# As the first release wrote it.
RELEASED = b"""hipattn tuning 1
gfx1201, 32 units, emulator | c9c9b2ff2a160077 | conv1x1-f16=short
gfx942, 304 units, emulator | 10484d4a4cbb8d17 | conv1x1-bf16=short forward-128-bf16=short
"""
AS_SAVED = {
    "as-written": lambda text: text,
    "bom": lambda text: b"\xef\xbb\xbf" + text,
    "bom-crlf": lambda text: b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n"),
    "no-last-newline": lambda text: text.rstrip(),
    "comments": lambda text: b"# lab \xe9\n\n" + text.replace(b"short\n", b"short # 4% | May\n# next\n"),
    "stray-lines": lambda text: text.replace(b"gfx942", b"\xff\x00 what?\n<<<<<<< HEAD\ngfx942"),
    "two-files-joined": lambda text: text.replace(b"gfx942", b"\xef\xbb\xbfhipattn tuning 1\ngfx942"),
}


@pytest.mark.parametrize("resave", AS_SAVED.values(), ids=AS_SAVED)
def test_a_file_as_users_save_it_is_read_and_keeps_every_other_byte(gfx942, tuning_path, warned, resave):
    tuning_path.parent.mkdir()
    tuning_path.write_bytes(resave(RELEASED))
    tuning_path.chmod(0o640)
    assert (forward_kernel(), warned()) == (GENERAL, [])
    tuning_file.save(None, {}, replacing=SHORT)
    kept, added = tuning_path.read_bytes().rstrip().rsplit(b"\n", 1)
    assert kept.rstrip() == resave(RELEASED).rstrip()
    assert added.endswith(b"| conv1x1-bf16=short")
    assert forward_kernel() == PLAIN
    assert tuning_path.stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize(
    ("target", "line"),
    [
        ("gfx942", "304 units, emulator | 10484d4a4cbb8d17"),
        ("gfx1201", "32 units, emulator | c9c9b2ff2a160077"),
    ],
)
def test_every_choice_of_the_first_release_still_holds(tuning_path, target, line):
    choices = {
        f"{kernel}-{size}-bf16": "alternative" for kernel in ("forward", "dq", "dkv") for size in (64, 128)
    }
    choices |= {"forward-256-f16": "short", "conv1x1-f16": "alternative", "indexer-128-f16": "rocwmma"}
    tuning_path.parent.mkdir()
    named = " ".join(f"{choice}={candidate}" for choice, candidate in choices.items())
    tuning_path.write_text(f"hipattn tuning 1\n{target}, {line} | {named}\n")
    with emulate(target):
        assert _tuning.read(None) == (choices, "")


def test_an_empty_file_is_as_a_missing_one(gfx942, tuning_path, warned):
    tuning_path.parent.mkdir()
    tuning_path.touch()
    assert (forward_kernel(), warned()) == (PLAIN, [])
    tuning_file.save(None, SHORT)
    assert forward_kernel() == GENERAL


def test_saves_at_once_keep_each_others_choices(tuning_path):
    """Each thread opens the lock for itself, as a process does."""

    def save(target, choice):
        with emulate(target):
            together.wait()
            tuning_file.save(None, {choice: "short"}, replacing=[choice])

    targets, choices = ("gfx90a", "gfx942", "gfx1201"), ("conv1x1-f16", "conv1x1-bf16", "forward-64-f16")
    threads = [threading.Thread(target=save, args=(target, each)) for target in targets for each in choices]
    together = threading.Barrier(len(threads))
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for target in targets:
        with emulate(target):
            assert _tuning.read(None) == (dict.fromkeys(choices, "short"), "")
    assert files_beside(tuning_path) == []


def test_a_folder_is_neither_read_nor_replaced(gfx942, tuning_path, warned):
    tuning_path.mkdir(parents=True)
    assert forward_kernel() == PLAIN
    assert "can't be read" in warned()[0]
    with pytest.raises(OSError, match="is not a file"):
        tuning_file.save(None, SHORT)


def test_a_failed_save_leaves_the_old_file(gfx942, tuning_path, monkeypatch):
    def fail(descriptor):
        raise OSError(28, "No space left on device")

    tuning_file.save(None, SHORT)
    saved = tuning_path.read_bytes()
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="No space left"):
        tuning_file.save(None, {})
    assert (tuning_path.read_bytes(), files_beside(tuning_path)) == (saved, [])


def test_a_link_and_windows_line_ends_are_followed(gfx942, tuning_path, tmp_path):
    tuning_path.parent.mkdir()
    tuning_path.symlink_to(tmp_path / "shared.txt")
    tuning_file.save(None, SHORT)
    assert tuning_path.is_symlink()
    tuning_path.write_bytes(tuning_path.read_bytes().replace(b"\n", b"\r\n"))
    assert forward_kernel() == GENERAL


def test_the_variables_that_place_the_file(monkeypatch):
    places = {
        "HIPATTN_TUNING_FILE": "/place",
        "XDG_CONFIG_HOME": "/place/hipattn/tuning.txt",
        "LOCALAPPDATA": "/place/hipattn/tuning.txt",
        "HOME": "/place/.config/hipattn/tuning.txt",
    }
    for variable in places:
        monkeypatch.setenv(variable, "/later")
    for variable, path in places.items():
        monkeypatch.setenv(variable, "/place")
        assert str(_tuning.location()) == path
        monkeypatch.setenv(variable, "")
    with pytest.raises(OSError, match="set HIPATTN_TUNING_FILE"):
        _tuning.location()


def test_the_file_is_read_at_the_first_call_alone(gfx942, tuning_path):
    tuning_file.save(None, SHORT)
    script = """
import os, torch, hipattn
path = os.environ["HIPATTN_TUNING_FILE"]
assert not torch.cuda.is_initialized()
os.rename(path + ".hidden", path)
q = torch.empty(1, 1024, 128, 128, dtype=torch.bfloat16)
with hipattn.testing.emulate("gfx942"):
    print(hipattn.explain(hipattn.flash_attn_func, q, q, q).kernel)
    os.remove(path)
    print(hipattn.explain(hipattn.flash_attn_func, q, q, q).kernel)
"""
    tuning_path.rename(f"{tuning_path}.hidden")
    assert subprocess.check_output([sys.executable, "-c", script], text=True).splitlines() == [GENERAL] * 2


@pytest.mark.parametrize("backend", ["gfx1201", "gpu"], indirect=True)
def test_a_compiled_function_loads_the_choices_in_one_graph(backend, tunable, fresh_compiler, monkeypatch):
    shrink(backend, monkeypatch)
    q = backend.randn(1, 256, 2 * compute_units(backend), 64, dtype=torch.float16)
    tuning_file.save(place_of(backend), {"forward-64-f16": "alternative"})
    compiled = torch.compile(hipattn.flash_attn_func, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(q, q, q), hipattn.flash_attn_func(q, q, q))
    assert kernels_of(compiled, q, q, q) == ["AttentionForward<f16, matrix, 64, 2>"]


def test_a_warning_that_is_an_error_stops_one_call_only(gfx942, tuning_path):
    tuning_path.mkdir(parents=True)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with pytest.raises(UserWarning, match="can't be read"):
            forward_kernel()
        assert forward_kernel() == PLAIN


def test_dynamo_does_not_trace_the_reading_of_the_file(gfx942, tuning_path):
    """An op that a compiled function runs eagerly calls `read` as a frame of its own."""
    tuning_file.save(None, SHORT)
    torch.compiler.reset()
    counters.clear()
    assert torch.compile(_tuning.read, backend="eager")(None).choices == SHORT
    assert not counters["frames"]
