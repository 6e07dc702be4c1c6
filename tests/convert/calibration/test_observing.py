"""What the statistics keep of each input: its sections, and its attention sinks."""

import numpy as np
import pytest

from llama_convert.convert.calibration.collection import collect
from llama_convert.convert.calibration.hessians import find_sinks
from support.calibrating import changed, model_of
from support.tiny_models import tiny_llama

SINK = 7  # the token that opens every window, and is nowhere else
WINDOWS = [np.r_[SINK, ids] for ids in np.random.default_rng(0).integers(8, 250, (16, 63))]


def first_layer(model, folder):
    """Return the statistics of each matrix's input."""
    stream = model.embed(model.quick_tensors, WINDOWS)
    turns = collect(model, 0, stream, model.matrices[0], folder)
    return {name: found for turn in turns for names, _, found in turn for name in names}


def first_layers_sinks(folder, tmp_path, length):
    """Return the sinks' rows for each matrix, when SINK's embedding is `length` times as long."""

    def lengthen(tensors):
        tensors["model.embed_tokens.weight"][SINK] *= length

    model = model_of(changed(folder, tmp_path / "model", lengthen))
    return {name: found.sinks for name, found in first_layer(model, tmp_path).items()}


def test_only_the_inner_activations_are_cut_into_sections(tmp_path):
    shape = {"hidden_size": 768, "intermediate_size": 1280, "num_hidden_layers": 1}
    model = model_of(tiny_llama(tmp_path, **shape))
    widths = {n: list(map(len, found.moments)) for n, found in first_layer(model, tmp_path).items()}
    assert widths.pop("model.layers.0.mlp.down_proj.weight") == [512, 512, 256]
    assert widths.pop("model.layers.0.mlp.up_proj.weight") == [768]
    assert {len(sections) for sections in widths.values()} == {1}


@pytest.mark.parametrize("scale", [1e-3, 1, 1e30])
def test_sinks_are_far_longer_than_the_usual_token(scale):
    lengths = np.array([100, 1, 2, 0, 1, 8, 1], np.float32)
    hidden = np.outer(lengths, np.full(64, scale, np.float32))
    assert np.flatnonzero(find_sinks(hidden)).tolist() == [0, 5]


def test_a_model_without_long_tokens_has_no_sinks(llama, tmp_path):
    assert {len(rows) for rows in first_layers_sinks(llama, tmp_path, 1).values()} == {0}


def test_every_matrix_keeps_its_inputs_for_the_sink_alone(llama, tmp_path):
    for name, rows in first_layers_sinks(llama, tmp_path, 1000).items():
        assert len(rows) > 1, name
        np.testing.assert_allclose(rows, rows[[0] * len(rows)], atol=1e-4, err_msg=name)


def test_only_the_experts_that_a_sink_is_sent_to_keep_it(mixture, tmp_path):
    found = first_layers_sinks(mixture, tmp_path, 1000)
    kept = [rows for name, rows in found.items() if ".w2." in name and len(rows)]
    assert len(kept) == model_of(mixture).spec.config.count("num_experts_per_tok")
    for rows in kept:
        np.testing.assert_allclose(rows, rows[[0] * len(rows)], atol=1e-4)
