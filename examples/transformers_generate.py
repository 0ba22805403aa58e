"""Continues left-padded prompts with hipattn's attention. Needs transformers, and downloads a model."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import hipattn

hipattn.register_transformers()

name, device = "distilbert/distilgpt2", "cuda" if torch.cuda.is_available() else "cpu"
model = AutoModelForCausalLM.from_pretrained(name, attn_implementation="hipattn").to(device)
tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
tokenizer.pad_token = tokenizer.eos_token

prompts = tokenizer(["The best thing about the sea is", "Once upon a"], padding=True, return_tensors="pt")
tokens = model.generate(**prompts.to(device), max_new_tokens=8, do_sample=False)
print(*tokenizer.batch_decode(tokens, skip_special_tokens=True), sep="\n")
