"""`use_sparse_attention` against eager attention."""

import collections
import copy
import io

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import hipattn
from tests.integrations.model_helpers import (
    assert_all_near,
    assert_near,
    import_optional,
    on_kernels,
    profiled_ops,
)
from tests.integrations.sparse_model_helpers import (
    each_latent_model,
    each_model,
    eager_model,
    logits_and_gradients,
    needs_known_release,
    padded_batch,
    sparse_and_eager,
)
from tests.integrations.transformers_helpers import logits, transformers

pytestmark = needs_known_release
without_emulator = pytest.mark.parametrize("backend", ["cpu", "gpu"], indirect=True)


@each_model
def test_logits_and_gradients(one_of_each, name):
    ours, eager = sparse_and_eager(name, one_of_each.device)
    inputs = padded_batch(one_of_each.device)
    assert_all_near(logits_and_gradients(ours, inputs), logits_and_gradients(eager, inputs))


@each_model
@on_kernels
@pytest.mark.exhaustive
def test_heads_of_the_real_sizes(backend, name):
    sizes = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
    if name == "deepseek_v4":
        sizes = {"head_dim": 512, "partial_rotary_factor": 0.125}
    ours, eager = sparse_and_eager(name, backend.device, index_head_dim=128, initializer_range=0.05, **sizes)
    inputs = {key: value[1:2] for key, value in padded_batch(backend.device).items()}
    assert_all_near(logits_and_gradients(ours, inputs), logits_and_gradients(eager, inputs))


@each_model
@pytest.mark.parametrize("length", [1, 2, 23])
@torch.no_grad()
def test_without_a_mask(name, length):
    ours, eager = sparse_and_eager(name)
    ids = torch.randint(1, 64, (2, length))
    for options in ({}, {"use_cache": False, "position_ids": torch.arange(5, 5 + length)[None]}):
        assert_near(ours.model(ids, **options)[0], eager.model(ids, **options)[0])


@pytest.mark.parametrize(("name", "indexers"), [("deepseek_v32", 3), ("glm_moe_dsa", 2), ("deepseek_v4", 1)])
def test_the_layers_run_our_ops(name, indexers):
    ours, _ = sparse_and_eager(name)
    with profiled_ops() as ops:
        ours(torch.randint(1, 64, (1, 9)))
    assert ops.count("hipattn::sparse_attention") == 3
    assert ops.count("hipattn::_indexer_scores") == indexers


@each_model
@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_gradient_checkpointing(name, is_reentrant):
    ours, eager = sparse_and_eager(name, use_cache=False)
    ours.train().gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    inputs = padded_batch()
    assert_all_near(logits_and_gradients(ours, inputs), logits_and_gradients(eager.train(), inputs))


@each_model
@pytest.mark.parametrize("mode", ["bfloat16", "autocast"])
def test_half_precision_errs_no_more_than_twice_as_much_as_eager(one_of_each, name, mode):
    # Rounding may change which keys win, so here all are listed.
    ours, eager = sparse_and_eager(name, one_of_each.device, index_topk=32)
    inputs = padded_batch(one_of_each.device)
    exact = logits_and_gradients(eager, inputs)

    def errors(model):
        model.zero_grad()
        if mode == "autocast":
            model.forward = torch.autocast(one_of_each.device.type, torch.bfloat16)(model.forward)
        results = logits_and_gradients(model.bfloat16() if mode == "bfloat16" else model, inputs)
        flat = [(a - b).flatten() for a, b in zip(results, exact, strict=True)]
        return torch.stack([flat[0].norm(), torch.cat(flat[1:]).norm()])

    assert (errors(ours) <= 2 * errors(eager)).all()


def assert_same_generation(ours, eager, inputs, **options):
    options |= {"max_new_tokens": 7, "output_logits": True, "return_dict_in_generate": True}
    actual, expected = (model.generate(**inputs, disable_compile=True, **options) for model in (ours, eager))
    assert actual.sequences.tolist() == expected.sequences.tolist()
    assert_near(torch.cat(actual.logits), torch.cat(expected.logits))


@each_model
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation(one_of_each, name, cache):
    inputs = {key: value[:2] for key, value in padded_batch(one_of_each.device, 11).items()}
    assert_same_generation(*sparse_and_eager(name, one_of_each.device), inputs, cache_implementation=cache)


@each_model
@pytest.mark.parametrize("options", [{"num_beams": 2}, {"prompt_lookup_num_tokens": 3}], ids=str)
def test_generation_that_reorders_or_crops_its_cache(name, options):
    assert_same_generation(
        *sparse_and_eager(name), {"input_ids": torch.randint(1, 64, (1, 20)).repeat(1, 2)}, **options
    )


@each_model
@pytest.mark.parametrize("cache", ["DynamicCache", "StaticCache"])
@torch.no_grad()
def test_chunks_share_a_cache_with_eager_attention(name, cache):
    ours, eager = sparse_and_eager(name)
    inputs = padded_batch()
    ids, mask = inputs.values()
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    past = getattr(transformers, cache)(
        config=ours.config, **{"max_cache_len": 30} if "Static" in cache else {}
    )
    steps = [(ours, 0, 3), (eager, 3, 5), (ours, 5, 14), (ours, 14, 15), (eager, 15, 17), (ours, 17, 23)]
    chunks = [
        model(ids[:, first:end], mask[:, :end], positions[:, first:end], past).logits
        for model, first, end in steps
    ]
    assert_near(torch.cat(chunks, 1)[mask.bool()], logits(eager, inputs | {"position_ids": positions}))


@each_latent_model
@without_emulator
@pytest.mark.parametrize("told_by", ["position_ids", "attention_mask", "cu_seq_lens_q", "seq_idx"])
def test_packed_samples_get_what_they_get_alone(backend, name, told_by):
    ours, eager = sparse_and_eager(name, backend.device)
    lengths = [9, 11, 1, 16, 3]
    ids = torch.randint(1, 64, (2, 20), device=backend.device)
    offsets = torch.tensor([0, *lengths]).cumsum(0).int()
    # Rotary positions are relative, so they need not restart where something else tells the samples.
    inputs = {"input_ids": ids}
    if told_by == "cu_seq_lens_q":
        inputs |= {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
    elif told_by == "seq_idx":
        inputs["seq_idx"] = torch.arange(5).repeat_interleave(torch.tensor(lengths)).view(2, 20)
    else:
        inputs["position_ids"] = torch.cat([torch.arange(length) for length in lengths]).view(2, 20)
    if told_by == "attention_mask":
        inputs["attention_mask"] = torch.ones_like(ids)
        inputs = {key: torch.nn.functional.pad(value, (2, 1)) for key, value in inputs.items()}
    actual = logits_and_gradients(ours, {key: value.to(ids.device) for key, value in inputs.items()})

    alone = torch.cat([eager(sample[None]).logits[0] for sample in ids.flatten().split(lengths)])
    alone.square().mean().backward()
    gradients = [each.grad for each in eager.parameters() if each.grad is not None]
    assert_all_near(actual, [alone.view_as(actual[0]), *gradients])


class LargestResults(TorchDispatchMode):
    """The most bytes for each op and type, so that a large linear tensor hides no small quadratic one."""

    def __init__(self):
        super().__init__()
        self.nbytes = collections.Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        for each in out if isinstance(out, tuple) else (out,):
            if isinstance(each, torch.Tensor):
                key = str(func), each.dtype
                self.nbytes[key] = max(self.nbytes[key], each.untyped_storage().nbytes())
        return out


@each_model
def test_no_tensor_grows_quadratically(name):
    def sizes(model, length):
        saved = {}

        def pack(tensor):
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        inputs = {key: value[1:2] for key, value in padded_batch(length=length).items()}
        with LargestResults() as largest, torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
            logits_and_gradients(model, inputs)
        return {**largest.nbytes, "all that is saved for backward": sum(saved.values())}

    def growth(model):
        short, long = sizes(model, 48), sizes(model, 480)
        return {key: size / max(short[key], 1) for key, size in long.items()}

    ours, eager = map(growth, sparse_and_eager(name))
    # Linear is 10 and quadratic 100. V4 cuts its queries into whole pieces, whose sizes move in steps.
    assert {key: factor for key, factor in ours.items() if factor > 15} == {}
    assert ours["all that is saved for backward"] <= 10
    assert max(eager.values()) >= 100


class ReadsNoValues(TorchDispatchMode):
    """Fails at each op that would wait for a GPU."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        assert name not in ("_local_scalar_dense", "is_nonzero", "equal", "nonzero", "masked_select")
        if name.startswith("index") and isinstance(args[1], list):
            assert all(each is None or each.dtype != torch.bool for each in args[1])
        return func(*args, **(kwargs or {}))


@each_model
@pytest.mark.parametrize("cache", [None, "DynamicCache", "StaticCache"])
@torch.no_grad()
def test_nothing_waits_for_the_device(name, cache):
    ours, eager = sparse_and_eager(name)
    ids, mask = padded_batch().values()
    positions = torch.arange(23)[None]
    size = {"max_cache_len": 30} if cache == "StaticCache" else {}
    past = cache and getattr(transformers, cache)(config=ours.config, **size)
    with ReadsNoValues():
        if past is None:
            mask, last = None, ours(ids, position_ids=positions, use_cache=False).logits
        else:
            for first, end in ((0, 15), (15, 22), (22, 23)):
                last = ours(ids[:, first:end], mask[:, :end], positions[:, first:end], past).logits
    assert_near(last[:2, -1], eager(ids, mask, positions).logits[:2, -1])


@each_model
@pytest.mark.exhaustive
def test_compiles_whole(name, fresh_compiler):
    ours, eager = sparse_and_eager(name, use_cache=False)
    inputs = padded_batch() | {"position_ids": torch.arange(23)[None]}
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    assert_all_near(logits_and_gradients(compiled, inputs), logits_and_gradients(eager, inputs))


@each_model
@torch.no_grad()
def test_checkpoints_are_unchanged(name, tmp_path):
    ours, eager = sparse_and_eager(name)
    assert list(ours.state_dict()) == list(eager.state_dict())
    for model, folder in ((ours, "ours"), (eager, "eager")):
        model.save_pretrained(tmp_path / folder)
    for path in (tmp_path / "eager").iterdir():
        assert (tmp_path / "ours" / path.name).read_bytes() == path.read_bytes()


@pytest.mark.parametrize("name", ["glm_moe_dsa", pytest.param("deepseek_v4", marks=pytest.mark.exhaustive)])
@torch.no_grad()
def test_copies_and_switches(name):
    ours, eager = sparse_and_eager(name)
    inputs, pickled = padded_batch(), io.BytesIO()
    torch.save(ours, pickled)
    pickled.seek(0)
    expected = logits(eager, inputs)

    def is_sparse(model):
        with profiled_ops() as ops:
            assert_near(logits(model, inputs), expected)
        return "hipattn::sparse_attention" in ops

    assert is_sparse(copy.deepcopy(ours)) and is_sparse(torch.load(pickled, weights_only=False))
    for implementation in ("eager", "hipattn"):
        ours.set_attn_implementation(implementation)
        assert not is_sparse(ours)
        assert is_sparse(hipattn.use_sparse_attention(ours))


@each_model
@torch.no_grad()
def test_layers_that_a_device_map_has_wrapped(name):
    accelerate = pytest.importorskip("accelerate")
    eager, inputs = eager_model(name), padded_batch()
    ours = accelerate.dispatch_model(copy.deepcopy(eager), {"": "cpu"}, force_hooks=True)
    assert "forward" in vars(ours.model.layers[0].self_attn)
    assert_near(logits(hipattn.use_sparse_attention(ours), inputs), logits(eager, inputs))


@pytest.mark.parametrize("block", [None, (48, 16)])
@torch.no_grad()
def test_an_fp8_up_projection(block):
    fp8 = import_optional("transformers.integrations.finegrained_fp8")
    ours, eager = sparse_and_eager("deepseek_v32")
    projection = fp8.FP8Linear(32, 128, block)
    projection.weight.copy_(torch.randn(128, 32))
    scales = projection.weight_scale_inv.uniform_(0.1, 0.3)
    ours.model.layers[0].self_attn.kv_b_proj = projection
    if block is not None:
        scales = scales[torch.arange(128)[:, None] // 48, torch.arange(32) // 16]
    eager.model.layers[0].self_attn.kv_b_proj.weight.copy_(projection.weight.float() * scales)
    inputs = padded_batch()
    assert_near(logits(ours, inputs), logits(eager, inputs))
