"""Parsing GGUF: its codes, its fields and its headers. No tensor is read here."""
