"""`make vllm-tests` runs these, on vLLM's own classes and engine. The rest of the suite needs no vLLM."""


def platform_class():
    """vLLM finds this through the entry point in `plugin`."""
    return "tests.vllm_backend.cpu_platform.Platform"
