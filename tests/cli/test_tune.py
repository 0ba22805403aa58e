"""`python -m hipattn tune`. Most tests run it on the emulator, with a clock that gives set times."""

import contextlib
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import hipattn
from hipattn import _C, _tuning
from hipattn._cli import machine, main, timing, tune_calls, tuning_file
from hipattn._cli.autotuner import Candidate
from hipattn._cli.workloads import Attention, Conv, Indexer
from tests.cli.tuning_helpers import compute_units, kernels_of, place_of, shrink

on_emulator = pytest.mark.parametrize("backend", ["gfx1201"], indirect=True)

SHORT_CONV, PLAIN_CONV = "PipelinedConv1x1<f16, matrix, 64, 0>", "Conv1x1<f16, matrix, 128, 0>"


def small_shapes(choice, compute_units):
    if choice.kernel == "conv1x1":
        return [Conv(1, 32, 16, 16, channels, "nhwc", choice.dtype) for channels in (16, 24)]
    if choice.kernel == "indexer":
        return [Indexer(1, 2, 40, dtype=choice.dtype)]
    length = 128 if choice.kernel == "forward" else 256
    return [Attention(1, 1, 1, length, length, choice.size, choice.dtype)]


@pytest.fixture
def times(backend, tuning_path, monkeypatch):
    """Stands in for the GPU. A call takes 100 us, unless this holds a time for its last kernel."""
    times = {}

    def replay(run):
        kernel = kernels_of(run)[-1]
        return SimpleNamespace(
            outputs=run(), median_microseconds=lambda flush, budget: times.get(kernel, 100)
        )

    shrink(backend, monkeypatch)
    all_choices, calls_for = tune_calls.choices_for, tune_calls.calls_for
    few = ("forward-64-f16", "dq-64-f16", "dkv-64-f16", "conv1x1-f16", "indexer-128-f16")
    monkeypatch.setattr(
        tune_calls, "choices_for", lambda place: [x for x in all_choices(place) if x.name in few]
    )
    monkeypatch.setattr(tune_calls, "shapes_for", small_shapes)
    monkeypatch.setattr(tune_calls, "calls_for", lambda *args: calls_for(*args[:2], backend.device))
    monkeypatch.setattr(timing, "Replay", replay)
    monkeypatch.setattr(timing, "timing_stream", contextlib.nullcontext)
    monkeypatch.setattr(machine, "current_gpu", _C.emulated_device)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: None)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Stand-in")
    return times


def row_of(name, out):
    (row,) = (line.split()[1:] for line in out.splitlines() if line.startswith(f"{name} "))
    return row


def saved():
    return _tuning.read(None)[0]


@pytest.mark.parametrize("gpu", ["gpu"], indirect=True)
def test_runs_on_the_gpu(gpu, tuning_path, capsys):
    """At full size, every candidate is right and runs kernels of its own."""
    if not tune_calls.choices_for(place_of(gpu)):
        pytest.skip("needs matrix units")
    assert main(["tune"]) == 0, capsys.readouterr().out
    repeats = [line for line in capsys.readouterr().out.splitlines() if "the same kernels" in line]
    # Hopper's own indexer takes the calls that the plain loop would.
    assert all(line.startswith("indexer-") and ", alternative is not" in line for line in repeats)
    assert _tuning.read(place_of(gpu))[0] is not None
    assert main(["info"]) == 0
    assert f"tuned in {tuning_path}" in capsys.readouterr().out


@pytest.mark.parametrize("backend", ["gfx90a", "gfx942", "gfx950", "gfx1151", "gfx1201"], indirect=True)
def test_each_call_tells_the_candidates_apart(backend, monkeypatch):
    """At full size, and so on tensors that are never written."""
    monkeypatch.setattr(torch.Tensor, "normal_", lambda tensor, *args, **kwargs: tensor)
    choices = tune_calls.choices_for(None)
    assert {choice.kernel for choice in choices} == set(tune_calls.KERNELS)
    for choice in (choice for choice in choices if choice.kernel != "indexer"):
        for call in tune_calls.calls_for(choice, compute_units(backend), backend.device):
            plans = set()
            for candidate in choice.candidates:
                _C.set_trial(None, {choice.name: candidate})
                try:
                    plans.add(tuple(kernels_of(call.run)))
                finally:
                    _C.set_trial(None, None)
            assert len(plans) == len(choice.candidates), choice.name


@on_emulator
def test_winners_are_printed_saved_and_used(times, tuning_path, capsys):
    times["AttentionForward<f16, matrix, 64, 0>"] = 80
    times["AttentionForward<f16, matrix, 64, 2>"] = 50
    times["AttentionBackward<f16, matrix, 64, 0>"] = 99
    times["AttentionBackward<f16, matrix, 64, 1>"] = 80
    times[PLAIN_CONV] = 200
    assert main(["tune"]) == 0
    out = capsys.readouterr().out
    assert row_of("forward-64-f16", out) == ["100.0", "1.25", "2.00", "alternative"]
    assert row_of("dq-64-f16", out) == ["100.0", "1.01", "default"]
    assert row_of("conv1x1-f16", out) == ["100.0", "1.00", "0.50", "default"]
    assert row_of("indexer-128-f16", out) == ["100.0", "1.00", "n/a", "default"]
    assert "rocwmma is not applicable: this build has no rocWMMA kernel" in out
    assert str(tuning_path) in out
    assert saved() == {"forward-64-f16": "alternative", "dkv-64-f16": "alternative"}
    q = torch.empty(1, 128, 1, 64, dtype=torch.float16)
    assert kernels_of(hipattn.flash_attn_func, q, q, q) == ["AttentionForward<f16, matrix, 64, 2>"]


@on_emulator
def test_a_run_remakes_only_its_own_choices_and_from_the_defaults(times, capsys):
    tuning_file.save(None, {"conv1x1-f16": "short", "dq-64-f16": "alternative"})
    times[SHORT_CONV] = 125
    assert main(["tune", "conv1x1"]) == 0
    out = capsys.readouterr().out
    assert row_of("conv1x1-f16", out) == ["100.0", "0.80", "1.00", "default"]
    assert saved() == {"dq-64-f16": "alternative"}
    assert "keep their defaults" not in out


@on_emulator
def test_a_partial_run_over_a_damaged_file_names_what_is_left_to_tune(times, tuning_path, capsys):
    tuning_file.save(None, {"dq-64-f16": "alternative"})
    tuning_path.write_text(tuning_path.read_text().replace("=", " "))
    times[SHORT_CONV] = 50
    assert main(["tune", "conv1x1"]) == 0
    assert "python -m hipattn tune forward dq dkv indexer\n" in capsys.readouterr().out
    assert _tuning.read(None) == ({"conv1x1-f16": "short"}, "")


@on_emulator
def test_another_file_is_refused_before_any_timing(times, tuning_path, capsys):
    tuning_path.parent.mkdir()
    tuning_path.write_text("hipattn tuning 2\nwhat comes later\n")
    assert main(["tune"]) == 1
    out, err = capsys.readouterr()
    assert (out, "another version" in err) == ("", True)
    assert tuning_path.read_text() == "hipattn tuning 2\nwhat comes later\n"


@on_emulator
def test_an_interrupted_run_keeps_what_it_decided(times, monkeypatch):
    def interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    times[SHORT_CONV] = 50
    monkeypatch.setattr(hipattn, "indexer_scores", interrupt)
    with pytest.raises(KeyboardInterrupt):
        main(["tune", "conv1x1", "indexer"])
    assert saved() == {"conv1x1-f16": "short"}


@on_emulator
def test_a_lack_of_memory_blames_no_candidate_and_keeps_the_saved_choice(times, monkeypatch, capsys):
    def exhaust(out):
        raise torch.OutOfMemoryError("HIP out of memory")

    tuning_file.save(None, {"conv1x1-f16": "short"})
    spoil(monkeypatch, PLAIN_CONV, exhaust)
    assert main(["tune", "conv1x1", "indexer"]) == 3
    out = capsys.readouterr().out
    assert (row_of("conv1x1-f16", out), "FAIL" in out) == (["skipped", "-", "-", "-"], False)
    assert saved() == {"conv1x1-f16": "short"}


@on_emulator
def test_a_candidate_that_runs_the_same_kernels_is_not_applicable(times, monkeypatch, capsys):
    shapes = [replace(shape, height=4) for shape in small_shapes(tune_calls.choices_for(None)[3], 1)]
    monkeypatch.setattr(tune_calls, "shapes_for", lambda *args: shapes)
    assert main(["tune", "conv1x1"]) == 0
    out = capsys.readouterr().out
    assert row_of("conv1x1-f16", out) == ["100.0", "n/a", "n/a", "default"]
    assert "short is not applicable: these calls would run the same kernels" in out


def spoil(monkeypatch, kernel, change):
    """Changes the convolution's results where it takes `kernel`."""
    right = hipattn.conv1x1

    def conv1x1(*args):
        is_explaining = hipattn._ops.common.explain.recording.plans is not None
        if is_explaining or hipattn.explain(right, *args).kernel != kernel:
            return right(*args)
        return change(right(*args))

    monkeypatch.setattr(hipattn, "conv1x1", conv1x1)


@on_emulator
@pytest.mark.parametrize("change", [lambda out: out + 1, lambda out: out * torch.nan, lambda out: 1 / 0])
def test_a_wrong_candidate_can_not_win(times, monkeypatch, capsys, change):
    times.update({PLAIN_CONV: 1, SHORT_CONV: 50})
    spoil(monkeypatch, PLAIN_CONV, change)
    assert main(["tune", "conv1x1"]) == 1
    out = capsys.readouterr().out
    assert row_of("conv1x1-f16", out) == ["100.0", "2.00", "FAIL", "short"]
    assert "conv1x1-f16, alternative failed: " in out
    assert saved() == {"conv1x1-f16": "short"}


@on_emulator
def test_nothing_is_saved_when_no_default_works(times, tuning_path, monkeypatch, capsys):
    spoil(monkeypatch, "PipelinedConv1x1<f16, matrix, 128, 0>", lambda out: out + 1)
    assert main(["tune", "conv1x1"]) == 1
    assert "default failed: the error is" in capsys.readouterr().out
    assert not any(tuning_path.parent.iterdir())


@pytest.mark.parametrize(
    ("first_call", "second_call", "wins"),
    [
        ((90, 90, 90), (100, 100, 100), True),
        ((98, 98, 98), (98, 98, 98), False),
        ((50, 50, 50), (110, 110, 110), False),
        ((80, 80, 101), (80, 80, 99), False),
    ],
    ids=["clear", "slight", "loses-on-one-call", "unsteady"],
)
def test_only_a_clear_gain_wins(first_call, second_call, wins):
    default = Candidate("default", [[100] * 3] * 2)
    assert Candidate("short", [list(first_call), list(second_call)]).clearly_beats(default) == wins


@on_emulator
def test_an_unwritable_place_fails_before_any_timing(times, tuning_path, capsys):
    tuning_path.parent.write_text("a file, where a folder should be")
    assert main(["tune"]) == 1
    out, err = capsys.readouterr()
    assert out == ""
    assert f"can't write {tuning_path}" in err


@pytest.mark.parametrize("backend", ["gfx1030"], indirect=True)
def test_a_scalar_target_has_nothing_to_tune(times, tuning_path, capsys):
    assert main(["tune"]) == 0
    assert "nothing to tune" in capsys.readouterr().out
    assert not tuning_path.parent.exists()


def test_without_a_gpu_it_says_so(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["tune"]) == 1
    assert "there is no GPU" in capsys.readouterr().err
