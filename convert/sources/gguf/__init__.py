"""Reading GGUF and the ggml formats before it."""
