"""Judging and damaging the models of the calibration tests."""

import shutil

from safetensors.numpy import load_file, save_file

from llama_convert.convert.calibration.layerwise import OnRuntime
from llama_convert.convert.reports.quality import compare_on_text
from llama_convert.convert.running.pipeline import Pipeline
from llama_convert.convert.sources import open_source

from .prose import ESSAY

CALIBRATION_TEXT, UNSEEN_TEXT = ESSAY[:-800], ESSAY[-800:]


def model_of(folder):
    source = open_source(str(folder))
    return OnRuntime(source, Pipeline([source], folder / "out"))


def kl(original, converted, text=UNSEEN_TEXT):
    return compare_on_text(str(original), [str(converted)], text)[0].kl_divergence


def changed(folder, target, change):
    """Copy a model's folder, letting `change` alter the dict of its tensors."""
    shutil.copytree(folder, target)
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, target / "model.safetensors")
    return target
