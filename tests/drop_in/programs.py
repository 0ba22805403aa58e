"""Unedited libraries on the installed `flash_attn` package. test_package.py runs this in a new process."""

import contextlib
import copy
from unittest import mock

import torch

import hipattn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@contextlib.contextmanager
def running_our_ops():
    emulator = hipattn.testing.emulate("gfx942") if DEVICE == "cpu" else contextlib.nullcontext()
    with emulator, torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        yield
    names = {event.name for event in profile.events()}
    assert "hipattn::_flash_attn" in names
    assert not any("scaled_dot_product" in name for name in names)


def check_transformers():
    from transformers import AutoModelForCausalLM, DataCollatorWithFlattening, MistralConfig

    sizes = {"hidden_size": 64, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = MistralConfig(
        vocab_size=50, num_hidden_layers=2, sliding_window=6, initializer_range=0.2, **sizes
    )
    own, flash = (
        AutoModelForCausalLM.from_config(copy.deepcopy(config), attn_implementation=name).to(DEVICE)
        for name in ("sdpa", "flash_attention_2")
    )
    flash.load_state_dict(own.state_dict())
    ids = torch.randint(3, 50, (3, 11), device=DEVICE)
    mask = torch.arange(11, device=DEVICE) >= torch.tensor([[0], [4], [9]], device=DEVICE)
    samples = [{"input_ids": row[shown].tolist()} for row, shown in zip(ids, mask, strict=True)]
    packed = DataCollatorWithFlattening(return_flash_attn_kwargs=True)(samples)
    packed = {name: x.to(DEVICE) if torch.is_tensor(x) else x for name, x in packed.items()}

    def logits_and_gradients(model, logits):
        return logits, torch.autograd.grad(logits.square().mean(), list(model.parameters()))

    # In float16, as transformers would cast float32 inputs for flash-attn.
    own, flash = own.half(), flash.half()
    expected = logits_and_gradients(own, own(ids, mask).logits[mask])
    for run in (lambda: flash(ids, mask).logits[mask], lambda: flash(**packed).logits[0]):
        with running_our_ops():
            actual = logits_and_gradients(flash, run())
        torch.testing.assert_close(actual, expected, rtol=1e-2, atol=2e-2)
    options = {"attention_mask": mask.long(), "max_new_tokens": 6, "do_sample": False, "pad_token_id": 0}
    with running_our_ops():
        tokens = flash.generate(ids, **options)
    assert torch.equal(tokens, own.generate(ids, **options))


def check_diffusers():
    from tests.integrations.diffusers_helpers import flux, output_and_gradients, wan

    for make in (flux, wan):
        model, inputs = make()
        model, inputs = model.to(DEVICE), {name: x.to(DEVICE) for name, x in inputs.items()}
        model.set_attention_backend("native")
        expected = output_and_gradients(model, inputs)
        for backend in ("flash", "flash_varlen"):
            model.set_attention_backend(backend)
            with running_our_ops():
                actual = output_and_gradients(model, inputs)
            torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


if __name__ == "__main__":
    torch.manual_seed(0)
    # transformers offers flash_attention_2 only beside a GPU.
    with mock.patch("transformers.utils.import_utils.is_torch_cuda_available", lambda: True):
        check_transformers()
    check_diffusers()
