"""What is known about families of models: architectures, tensor roles, RoPE, tokenizers."""
