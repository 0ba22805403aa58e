"""`generate_batch` with attn_implementation="hipattn", against `generate` with "eager"."""

import contextlib
import gc
import importlib

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import hipattn
from tests.conftest import Backend
from tests.integrations.model_helpers import assert_near, emulated
from tests.integrations.transformers_helpers import DECODERS, RELEASE, SMALL, decoders, pair, transformers

paged_releases = importlib.import_module("hipattn._integrations.transformers.paged_releases")
batching = transformers.generation.continuous_batching
Manager, Runner = batching.ContinuousBatchingManager, batching.model_runner.ModelRunner

PAGE_SIZE = "block_size" if RELEASE < (5, 18) else "page_size"
CPU = Backend("cpu")
MODELS = [*DECODERS, "mistral"]  # Llama has no window, Mistral has one in all layers, and the others in half.
without_emulator = pytest.mark.parametrize("backend", ["cpu", "gpu"], indirect=True)


@pytest.fixture(autouse=True)
def _small_machine(monkeypatch):
    """transformers would need psutil to find the CPU's memory, and collects garbage for most of a test."""
    sizer = batching.cache if RELEASE < (5, 27) else batching.continuous_api
    monkeypatch.setattr(sizer, "get_device_and_memory_breakdown", lambda: (None, 1 << 26, 0, 0))
    if not torch.cuda.is_available():  # An old graph must not be collected during a capture.
        monkeypatch.setattr(gc, "collect", lambda generation=2: 0)


@pytest.fixture
def while_generating(monkeypatch):
    """Takes a function that makes a context, which the manager's thread then runs in."""

    def enter(make_context):
        def run(manager, loop=Manager._run_generation_loop, **kwargs):
            with make_context():
                loop(manager, **kwargs)

        monkeypatch.setattr(Manager, "_run_generation_loop", run)

    return enter


def models(backend, name):
    if name == "mistral":
        sizes = decoders(backend, "llama")[0].config.to_dict() | {
            "sliding_window": 100 if backend.is_gpu else 6
        }
        del sizes["model_type"]
        return pair(backend, transformers.MistralConfig(**sizes))
    ours, eager = decoders(backend, name)
    if name == "gpt_oss":
        ours.set_experts_implementation("batched_mm")  # The eager experts can't be captured or compiled.
    return ours, eager


def scale_of(model):
    """The window is 6 tokens, or 100 on a GPU."""
    return 16 if model.device.type == "cuda" else 1


def prompts_for(model, lengths=(41, 3, 23, 9, 1)):
    return [torch.randint(1, 64, (length * scale_of(model),)).tolist() for length in lengths]


def options_for(model, **options):
    """A batch's budget of tokens lies between the window and the longest prompt."""
    sizes = {PAGE_SIZE: 4 * scale_of(model), "num_blocks": 64, "max_batch_tokens": 16 * scale_of(model)}
    return transformers.ContinuousBatchingConfig(return_logprobs=True, **sizes | options)


def greedy(tokens):
    return transformers.GenerationConfig(max_new_tokens=tokens, do_sample=False, eos_token_id=-1)


def generate_batch(model, prompts, tokens=8, **options):
    results = list(model.generate_batch(prompts, greedy(tokens), options_for(model, **options)).values())
    assert [result.error for result in results] == [None] * len(prompts)
    return results


def assert_as_generate(results, eager, prompts, tokens=8):
    for result, prompt in zip(results, prompts, strict=True):
        ids = torch.tensor([prompt], device=eager.device)
        expected = eager.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=tokens,
            do_sample=False,
            eos_token_id=None,
            return_dict_in_generate=True,
            output_logits=True,
        )
        assert result.generated_tokens == expected.sequences[0, len(prompt) :].tolist()
        assert_near(torch.tensor(result.logprobs), torch.cat(expected.logits).log_softmax(1).amax(1).cpu())


def check(ours, eager, prompts=None, tokens=8, **options):
    prompts = prompts or prompts_for(ours)
    assert_as_generate(generate_batch(ours, prompts, tokens, **options), eager, prompts, tokens)


@without_emulator
@pytest.mark.parametrize("name", MODELS)
def test_matches_generate(backend, name):
    """On a GPU the defaults include graphs, and batches that overlap."""
    ours, eager = models(backend, name)
    check(ours, eager)
    assert ours.config._attn_implementation == "hipattn"


@pytest.mark.parametrize("backend", ["gpu"], indirect=True)
@pytest.mark.parametrize("name", MODELS)
def test_matches_generate_without_graphs(backend, name):
    check(*models(backend, name), use_cuda_graph=False)


@pytest.mark.parametrize("backend", ["gpu"], indirect=True)
@pytest.mark.parametrize("overlaps", [False, True])
def test_inputs_that_a_busy_gpu_writes_late(backend, overlaps, monkeypatch):
    """Where batches overlap, the latest releases wait by themselves."""
    inputs_class = batching.input_outputs.ContinuousBatchingIOs
    name = "_reset_static_tensors" if overlaps else "get_model_kwargs"
    original = getattr(inputs_class, name)

    def write_late(inputs, **kwargs):
        result, offsets = original(inputs, **kwargs), inputs.cumulative_seqlens_q
        if offsets.is_cuda:
            written = offsets.clone()
            offsets.zero_()
            torch.cuda._sleep(10**9 if overlaps else 10**8)
            offsets.copy_(written)
        return result

    monkeypatch.setattr(inputs_class, name, write_late)
    (ours, eager), are_written = models(backend, "llama"), []

    def note_step(model, args, kwargs):
        if "read_index" in kwargs:  # 5.27 first runs the model once on the default stream.
            are_written.append(torch.cuda.default_stream().query())

    ours.register_forward_pre_hook(note_step, with_kwargs=True)
    check(ours, eager, use_cuda_graph=False, use_async_batching=overlaps)
    assert set(are_written) == {True}


@emulated
def test_matches_generate_on_the_kernels(backend, while_generating):
    while_generating(lambda: hipattn.testing.emulate(backend.name))
    ours, eager = models(backend, "gpt_oss")
    check(ours, eager, prompts_for(ours, (19, 3)), tokens=3)


@pytest.mark.parametrize("budget", [1, 5, 6, 7])
def test_chunks_about_as_long_as_the_window(budget):
    ours, eager = models(CPU, "mistral")
    check(ours, eager, prompts_for(ours, (17, 4)), tokens=4, max_batch_tokens=budget)


def test_several_groups_of_each_type():
    config = models(CPU, "gemma2")[0].config
    config.layer_types = [f"{kind}_attention" for kind in ("sliding", "full", "sliding", "sliding", "full")]
    config.num_hidden_layers = 5
    check(*pair(CPU, config), tokens=3, num_blocks=128)


def test_a_sequence_that_outgrows_the_decoding_table():
    ours, eager = models(CPU, "llama")
    check(ours, eager, prompts_for(ours, (5, 2)), max_blocks_per_request=2)


@without_emulator
def test_shared_prefixes(backend, monkeypatch):
    shared = []

    def search(*args, original=batching.PagedAttentionCache.search_prefix_match):
        shared.append(original(*args))
        return shared[-1]

    monkeypatch.setattr(batching.PagedAttentionCache, "search_prefix_match", search)
    ours, eager = models(backend, "llama")
    prefix, *tails = prompts_for(ours, (24, 5, 2, 1))
    prompts = [prefix + tail for tail in tails]
    with ours.continuous_batching_context_manager(
        greedy(8), continuous_batching_config=options_for(ours)
    ) as manager:
        results = [manager.get_result(manager.add_request(prompt), timeout=100) for prompt in prompts]
    # With asynchronous batching, as on a GPU, transformers may find only a part of the prefix at first.
    assert 0 == shared[0] < shared[1] <= shared[2] == len(prefix)
    assert_as_generate(results, eager, prompts)


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_a_cache_too_small_for_all_requests(name):
    """Requests are put aside, and their pages go to others."""
    ours, eager = models(CPU, name)
    check(ours, eager, prompts_for(ours, (9, 7, 6, 5)), tokens=12, num_blocks=10, safety_margin=0.0)


def test_a_manager_that_is_kept():
    ours, eager = models(CPU, "gemma2")
    for _ in range(2):
        prompts = prompts_for(ours, (19, 3))
        results = ours.generate_batch(prompts, greedy(8), options_for(ours), persistent_manager=True)
        assert_as_generate(results.values(), eager, prompts)
        assert ours.config._attn_implementation == "hipattn"


@pytest.mark.skipif(RELEASE < (5, 27), reason="older releases keep their cache during a pause")
def test_a_cache_that_is_released_and_restored(monkeypatch):
    """As `pause(release_memory=True)` does, but after every step."""

    def compute(runner, *args, original=Runner.compute_batch):
        original(runner, *args)
        runner.cache._host_copy = torch.empty_like(runner.cache.cache_tensor)  # Pinning needs a GPU.
        released.append(runner.cache.release_memory())
        runner.cache.restore_memory()

    released = []
    monkeypatch.setattr(Runner, "compute_batch", compute)
    check(*models(CPU, "gemma2"))
    assert min(released) > 0


def test_forks_copy_the_cache_that_the_kernels_read():
    ours, eager = models(CPU, "gemma2")
    (prompt,) = prompts_for(ours, (11,))
    settings = greedy(8)
    settings.num_return_sequences = 2
    with ours.continuous_batching_context_manager(
        settings, continuous_batching_config=options_for(ours)
    ) as manager:
        manager.add_request(prompt)
        results = [manager.get_result(timeout=100) for _ in range(2)]
    assert_as_generate(results, eager, [prompt] * 2)


@pytest.fixture
def replays(monkeypatch):
    """Pads as for CUDA graphs. As in a replay, a step gets the inputs of the first with its key."""
    keys, recorded = [], {}

    def start(runner, *args, original=Runner.__init__, **kwargs):
        original(runner, *args, **kwargs)
        runner.pad_inputs = runner.inputs_and_outputs.use_cuda_graph_varlen = True

    def compute(runner, model, inputs, original=Runner.compute_batch):
        keys.append(runner.inputs_and_outputs._get_graph_key())
        original(runner, model, recorded.setdefault(keys[-1], inputs))

    monkeypatch.setattr(Runner, "__init__", start)
    monkeypatch.setattr(Runner, "compute_batch", compute)
    return keys


@pytest.mark.parametrize("name", ["llama", "gpt_oss"])
def test_padded_replays(name, replays, monkeypatch):
    warnings = []
    monkeypatch.setattr(batching.model_runner.logger, "warning", warnings.append)
    check(*models(CPU, name), q_padding_interval_size=8)
    assert not [each for each in warnings if each.startswith("Failed to warm up") and "no blocks" not in each]
    assert len(set(replays)) < len(replays) / 2


def test_a_padded_chunk_longer_than_the_cache(replays):
    ours, eager = models(CPU, "mistral")
    check(ours, eager, prompts_for(ours, (41,)), num_blocks=3)


@without_emulator
@pytest.mark.parametrize(("name", "step"), [("llama", "decode"), ("gemma2", "varlen")])
def test_compiles_whole(backend, name, step, replays, fresh_compiler):
    """So no step reads a tensor on the host."""
    graphs = []

    def compiler(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    ours, eager = models(backend, name)
    config = transformers.CompileConfig(fullgraph=True, backend=compiler, mode=None, dynamic=False)
    options = {f"{step}_compile_config": config, "use_cuda_graph": False}
    check(ours, eager, prompts_for(ours, (19,)), tokens=3, **options)
    assert graphs
    assert all("hipattn" in code and "item" not in code.replace("getitem", "") for code in graphs)


def storages_of(cache):
    tensors = cache.key_cache + cache.value_cache if RELEASE < (5, 18) else [cache.cache_tensor]
    return [each.untyped_storage() for each in tensors]


def bytes_of(cache):
    return sum(each.nbytes() for each in storages_of(cache))


class CacheUsers(TorchDispatchMode):
    """Records each op, views apart, that gets transformers' cache, and the size of the largest result."""

    def __init__(self):
        super().__init__()
        self.addresses, self.ops, self.most_elements, self.reads_on_host = set(), [], 0, False

    def holds_cache(self, values):
        tensors = (each for each in tree_leaves(values) if isinstance(each, torch.Tensor))
        return any(each.untyped_storage().data_ptr() in self.addresses for each in tensors)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        waits = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)
        is_by_numbers = func is torch.ops.aten.index.Tensor and all(
            each is None or each.dtype != torch.bool for each in args[1]
        )
        self.reads_on_host |= any(tag in func.tags for tag in waits) and not is_by_numbers
        if not func.is_view:
            if self.holds_cache((args, kwargs)):
                self.ops.append(func.name())
            sizes = (each.numel() for each in tree_leaves(out) if isinstance(each, torch.Tensor))
            self.most_elements = max([self.most_elements, *sizes])
        return out


@without_emulator
@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_the_cache_is_read_in_place_and_with_no_mask(backend, name):
    ours, _ = models(backend, name)
    users, steps = CacheUsers(), contextlib.ExitStack()
    masks = []

    def before(model, args, inputs):
        if "read_index" in inputs:  # Otherwise transformers is only asking for the keys' shapes.
            users.addresses = {each.data_ptr() for each in storages_of(inputs["cache"])}
            masks.append(inputs["attention_mask"])
            steps.enter_context(users)

    ours.register_forward_pre_hook(before, with_kwargs=True)
    ours.register_forward_hook(lambda *_: steps.close(), always_call=True)
    (prompt,) = prompts_for(ours, (160,))
    generate_batch(ours, [prompt], tokens=3, use_cuda_graph=False)

    assert masks == [None] * 12
    assert not users.reads_on_host
    assert set(users.ops) == {"hipattn::_flash_attn_paged", "hipattn::_slot_append"}
    assert users.ops.count("hipattn::_flash_attn_paged") == len(masks) * ours.config.num_hidden_layers
    assert users.most_elements < len(prompt) * 16 * scale_of(ours)  # the last chunk's scores of one head


def cache_for(model, **options):
    options = transformers.ContinuousBatchingConfig(max_batch_tokens=4096, **{PAGE_SIZE: 16}, **options)
    manager = model.init_continuous_batching(greedy(1), options)
    manager.warmup()
    return manager.batch_processor.cache


def test_memory_goes_to_staging_and_none_to_masks():
    window, llama = (
        bytes_of(cache_for(models(CPU, name)[0], max_blocks_per_request=0)) for name in ("mistral", "llama")
    )
    assert llama > (1 << 26) / 4
    if RELEASE < (5, 18):  # Each layer has staging, which takes the place of blocks.
        assert window == pytest.approx(llama, rel=0.03)
    else:  # The layers share the keys and values of one batch.
        assert window - llama == pytest.approx(4096 * 2 * 2 * 16 * torch.float32.itemsize, rel=0.1)


@pytest.mark.skipif(RELEASE < (5, 27), reason="older releases only estimate a step's memory")
@pytest.mark.parametrize("name", ["llama", "gpt_oss"])
def test_steps_that_measure_memory(name, monkeypatch):
    """transformers runs them on a cache of their own, if the device counts its memory."""
    readings = []
    for module in (batching.continuous_api, batching.model_runner):
        monkeypatch.setattr(module, "pop_peak_memory", lambda device: readings.append(device) or (0, 0))
    check(*models(CPU, name), tokens=2, num_blocks=None)
    assert len(readings) > 10


def test_it_is_not_swapped_for_flash_attn(monkeypatch):
    monkeypatch.setattr(batching.continuous_api, "is_flash_attn_2_available", lambda **_: True)
    ours = models(CPU, "llama")[0].half()
    ours.init_continuous_batching(greedy(1), options_for(ours))
    assert ours.config._attn_implementation == ("hipattn_paged" if RELEASE < (5, 24) else "hipattn")


def test_an_ordinary_call_while_a_manager_runs():
    ours, eager = models(CPU, "llama")
    ids = torch.tensor(prompts_for(ours, (5,)))
    with ours.continuous_batching_context_manager(greedy(1), continuous_batching_config=options_for(ours)):
        if RELEASE < (5, 24):
            with pytest.raises(ValueError, match="got no paged cache"):
                ours(ids)
        else:
            assert_near(ours(ids).logits, eager(ids).logits)


def test_graphs_are_the_default_on_a_gpu_for_hipattn_alone(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    if RELEASE >= (5, 19):
        monkeypatch.setattr(batching.initialization, "get_accelerator_graph_name", lambda: "CUDAGraph")
    on_cpu = models(CPU, "llama")[0].init_continuous_batching(greedy(1)).continuous_batching_config
    assert (on_cpu.use_cuda_graph, on_cpu.use_async_batching) == ((False, False), False)
    both = models(CPU, "llama")
    monkeypatch.setattr(type(both[0]), "device", torch.device("cuda"))
    ours, eager = (model.init_continuous_batching(greedy(1)).continuous_batching_config for model in both)
    assert (ours.use_cuda_graph, ours.max_blocks_per_request > 0) == ((True, True), True)
    assert (eager.use_cuda_graph, eager.max_blocks_per_request) == ((False, False), 0)


def test_a_ring_with_more_rows_than_int32_is_refused(monkeypatch):
    ours, _ = models(CPU, "mistral")
    lay_out = paged_releases.lay_out
    monkeypatch.setattr(paged_releases, "lay_out", lambda cache: lay_out(cache)._replace(page_stride=1 << 31))
    with pytest.raises(ValueError, match="lower num_blocks"):
        cache_for(ours, num_blocks=2, max_memory_percent=100)


def test_other_attention_keeps_its_cache():
    eager, reference = models(CPU, "mistral")[::-1]
    check(eager, reference, tokens=2)
    theirs, ours = (cache_for(model, num_blocks=2, max_memory_percent=100) for model in (eager, reference))
    assert bytes_of(theirs) < bytes_of(ours) / 10


@pytest.mark.parametrize("version", ["5.15.1", "5.28.0.dev0", "6.17.0"])
def test_other_releases_are_refused(version, monkeypatch):
    ours, eager = models(CPU, "llama")
    monkeypatch.setattr(paged_releases.transformers, "__version__", version)
    with pytest.raises(NotImplementedError, match=f"needs transformers 5.16 to 5.27, but this is {version}"):
        ours.generate_batch([[1, 2]], greedy(1))
    assert ours.config._attn_implementation == "hipattn"
    assert eager.init_continuous_batching(greedy(1))


def error_of(model):
    with model.continuous_batching_context_manager(
        greedy(2), continuous_batching_config=options_for(model)
    ) as manager:
        return manager.get_result(manager.add_request([1, 2]), timeout=100).error


def test_a_layer_that_attends_twice_is_refused():
    """Its second values would overwrite its first. They are not those that it gave the cache, either."""
    ours, _ = pair(CPU, transformers.DiffLlamaConfig(**SMALL, intermediate_size=32))
    assert ("layer 0 attends twice" if RELEASE < (5, 24) else "layer 0 changes its keys") in error_of(ours)


def test_a_layer_with_attention_of_its_own_is_refused():
    ours, eager = models(CPU, "llama")
    ours.model.layers[1].self_attn.config = eager.config
    assert "1 of LlamaForCausalLM's 2 layers attend" in error_of(ours)


def test_a_window_that_the_cache_lacks_is_refused():
    ours, _ = models(CPU, "gemma2")
    ours.model.layers[1].self_attn.sliding_window = 3
    assert "layer 1 has a window of 3" in error_of(ours)


def test_a_layer_that_is_not_causal_is_refused():
    ours, _ = models(CPU, "llama")
    ours.model.layers[1].self_attn.is_causal = False
    assert "needs causal attention" in error_of(ours)


def test_latent_attention_is_refused():
    config = transformers.DeepseekV3Config(**SMALL, num_key_value_heads=2, intermediate_size=32)
    with pytest.raises(NotImplementedError, match="has latent attention"):
        pair(CPU, config)[0].generate_batch([[1, 2]], greedy(1))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"is_causal": False}, "needs causal attention"),
        ({"attention_mask": torch.ones(1)}, "passes a mask"),
        ({"position_bias": torch.ones(1)}, "passes position_bias"),
        ({"indices": torch.ones(1)}, "passes indices"),
    ],
)
def test_what_pages_can_not_honour_is_refused(keywords, message):
    x, attend = torch.ones(1, 1, 4, 8), transformers.AttentionInterface()["hipattn"]
    with pytest.raises(NotImplementedError, match=message):
        attend(None, x, x, x, **{"attention_mask": None, "hipattn_step": ()} | keywords)
