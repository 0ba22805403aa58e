"""`generate_batch` with attn_implementation="hipattn", against `generate` with "eager"."""

import contextlib
import gc

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import hipattn
from tests.conftest import Backend
from tests.integrations.model_helpers import assert_near, emulated
from tests.integrations.transformers_helpers import DECODERS, SMALL, decoders, pair, transformers

batching = transformers.generation.continuous_batching
Manager, Runner = batching.ContinuousBatchingManager, batching.model_runner.ModelRunner

CPU = Backend("cpu")
MODELS = [*DECODERS, "mistral"]  # Llama has no window, Mistral has one in all layers, and the others in half.
without_emulator = pytest.mark.parametrize("backend", ["cpu", "gpu"], indirect=True)


@pytest.fixture(autouse=True)
def _small_machine(monkeypatch):
    """transformers would need psutil to find the CPU's memory, and collects garbage for most of a test."""
    monkeypatch.setattr(batching.cache, "get_device_and_memory_breakdown", lambda: (None, 1 << 26, 0, 0))
    if not torch.cuda.is_available():  # An old graph must not be collected during a capture.
        monkeypatch.setattr(gc, "collect", lambda generation=2: 0)


@pytest.fixture
def while_generating(monkeypatch):
    """Takes a function that makes a context, which the manager's thread then runs in."""

    def enter(make_context):
        def run(manager, loop=Manager._run_generation_loop):
            with make_context():
                loop(manager)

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
    sizes = {"block_size": 4 * scale_of(model), "num_blocks": 64, "max_batch_tokens": 16 * scale_of(model)}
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
def test_shared_prefixes(backend):
    ours, eager = models(backend, "llama")
    prefix, *tails = prompts_for(ours, (24, 5, 2, 0))
    prompts = [prefix + tail for tail in tails]
    with ours.continuous_batching_context_manager(
        greedy(8), continuous_batching_config=options_for(ours)
    ) as manager:
        results = [manager.get_result(manager.add_request(prompt), timeout=100) for prompt in prompts]
        assert manager.batch_processor.cache._total_prefix_length == 2 * len(prefix)
    assert_as_generate(results, eager, prompts)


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
def test_padded_replays(name, replays):
    check(*models(CPU, name), q_padding_interval_size=8)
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


class CacheUsers(TorchDispatchMode):
    """Records each op, views apart, that gets transformers' cache, and the size of the largest result."""

    def __init__(self):
        super().__init__()
        self.addresses, self.ops, self.most_elements = set(), [], 0

    def holds_cache(self, values):
        tensors = (each for each in tree_leaves(values) if isinstance(each, torch.Tensor))
        return any(each.untyped_storage().data_ptr() in self.addresses for each in tensors)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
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
        cache = inputs["cache"]
        users.addresses = {each.untyped_storage().data_ptr() for each in cache.key_cache + cache.value_cache}
        masks.append(inputs["attention_mask"])
        steps.enter_context(users)

    ours.register_forward_pre_hook(before, with_kwargs=True)
    ours.register_forward_hook(lambda *_: steps.close(), always_call=True)
    (prompt,) = prompts_for(ours, (160,))
    generate_batch(ours, [prompt], tokens=3, use_cuda_graph=False)

    assert masks == [None] * 12
    assert set(users.ops) == {"hipattn::_flash_attn_paged", "hipattn::_slot_append"}
    assert users.ops.count("hipattn::_flash_attn_paged") == len(masks) * ours.config.num_hidden_layers
    assert users.most_elements < len(prompt) * 16 * scale_of(ours)  # the last chunk's scores of one head


def cache_for(model, **options):
    options = transformers.ContinuousBatchingConfig(block_size=16, max_batch_tokens=4096, **options)
    return model.init_continuous_batching(greedy(1), options)._create_batch_processor().cache


def test_memory_goes_to_staging_and_none_to_masks():
    window, llama = (
        cache_for(models(CPU, name)[0], max_blocks_per_request=0) for name in ("mistral", "llama")
    )
    used, llama_used = (
        sum(each.untyped_storage().nbytes() for each in cache.key_cache + cache.value_cache)
        for cache in (window, llama)
    )
    assert llama_used > (1 << 26) / 2
    assert window.num_blocks < llama.num_blocks - 4096 / 16 / 2
    assert used == pytest.approx(llama_used, rel=0.03)


def test_it_is_not_swapped_for_flash_attn(monkeypatch):
    monkeypatch.setattr(batching.continuous_api, "is_flash_attn_2_available", lambda **_: True)
    ours, _ = models(CPU, "llama")
    ours.init_continuous_batching(greedy(1), options_for(ours))
    assert ours.config._attn_implementation == "paged|hipattn"
    with pytest.raises(ValueError, match="got no paged cache"):
        ours(torch.ones(1, 3, dtype=torch.long))


def test_graphs_are_the_default_on_a_gpu_for_hipattn_alone(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    on_cpu = models(CPU, "llama")[0].init_continuous_batching(greedy(1)).continuous_batching_config
    assert (on_cpu.use_cuda_graph, on_cpu.use_async_batching) == ((False, False), False)
    both = models(CPU, "llama")
    monkeypatch.setattr(type(both[0]), "device", torch.device("cuda"))
    ours, eager = (model.init_continuous_batching(greedy(1)).continuous_batching_config for model in both)
    assert (ours.use_cuda_graph, ours.max_blocks_per_request > 0) == ((True, True), True)
    assert (eager.use_cuda_graph, eager.max_blocks_per_request) == ((False, False), 0)


def test_other_attention_keeps_its_cache():
    eager, reference = models(CPU, "mistral")[::-1]
    check(eager, reference, tokens=2)
    cache = cache_for(eager, num_blocks=2, max_memory_percent=100)
    assert cache.key_cache[0].untyped_storage().nbytes() == cache.key_cache[0].nbytes


@pytest.mark.parametrize("version", ["5.15.1", "5.18.0", "6.17.0"])
def test_other_releases_are_refused(version, monkeypatch):
    ours, eager = models(CPU, "llama")
    monkeypatch.setattr("hipattn._integrations.transformers.batching.transformers.__version__", version)
    with pytest.raises(NotImplementedError, match=f"needs transformers 5.16 or 5.17, but this is {version}"):
        ours.generate_batch([[1, 2]], greedy(1))
    assert ours.config._attn_implementation == "hipattn"
    assert eager.init_continuous_batching(greedy(1))


def test_a_layer_that_attends_twice_is_refused():
    """Its second values would overwrite its first."""
    ours, _ = pair(CPU, transformers.DiffLlamaConfig(**SMALL, intermediate_size=32))
    (result,) = ours.generate_batch([[1, 2]], greedy(2), options_for(ours)).values()
    assert "layer 0 attends twice" in result.error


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
    x, attend = torch.ones(1, 1, 4, 8), transformers.AttentionInterface()["paged|hipattn"]
    with pytest.raises(NotImplementedError, match=message):
        attend(None, x, x, x, **{"attention_mask": None, "hipattn_step": ()} | keywords)
