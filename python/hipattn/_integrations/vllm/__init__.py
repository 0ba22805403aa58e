"""hipattn as an attention backend of vLLM. `hipattn_vllm` registers it, and imports it once selected."""
