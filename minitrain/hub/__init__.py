"""Hugging Face's formats, in and out: configs, weights and tokenizers."""
