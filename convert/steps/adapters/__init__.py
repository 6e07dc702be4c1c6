"""Merging PEFT's LoRA adapters into a model."""

from .merging import merge_adapter
from .reading import Adapter, note_if_adapter, open_adapter

__all__ = ["Adapter", "merge_adapter", "note_if_adapter", "open_adapter"]
