"""Merging PEFT's LoRA adapters into a model."""
