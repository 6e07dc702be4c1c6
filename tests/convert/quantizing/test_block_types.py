"""Converting to each block type, beside llama-quantize."""

import gguf
import numpy as np
import pytest

from llama_convert import native
from llama_convert.convert import convert
from llama_convert.format import FormatError, save
from llama_convert.format.dtypes import DTYPES
from llama_convert.loader import load
from llama_convert.runtime import Decoder
from support.block_types import PRODUCED
from support.oracle import llama_cpp_output, relative_error, run
from support.tiny_models import PROSE, tiny_llama

PLAIN = [name for name in PRODUCED if not DTYPES[name].needs_importance]
SEARCHED = [name for name in PLAIN if name not in ("q8_0", "q4_0")]
MATRICES = "*_proj.weight"


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return tiny_llama(folder, hidden_size=256, intermediate_size=256, initializer_range=0.04)


def matrices(path):
    tensors = [tensor for tensor in gguf.GGUFReader(path).tensors if len(tensor.shape) == 2]
    return {t.name: (t.tensor_type.name, gguf.dequantize(t.data, t.tensor_type)) for t in tensors}


@pytest.fixture(scope="module")
def trained(tmp_path_factory, hub_model):
    """A Llama of one layer whose matrices are cut from SmolLM2's, outliers and all."""
    from safetensors.torch import load_file, save_file

    real = load_file(hub_model("HuggingFaceTB/SmolLM2-135M-Instruct") / "model.safetensors")
    shape = {"hidden_size": 512, "intermediate_size": 512, "num_attention_heads": 8}
    folder = tiny_llama(tmp_path_factory.mktemp("trained"), num_hidden_layers=1, **shape)
    cut = {
        name: real.get(name, tensor)[tuple(map(slice, tensor.shape))].float().contiguous()
        for name, tensor in load_file(folder / "model.safetensors").items()
    }
    save_file(cut, folder / "model.safetensors")
    floats = tmp_path_factory.mktemp("floats") / "f32.gguf"
    convert(folder, floats)
    return floats


@pytest.mark.hub
@pytest.mark.parametrize("dtype", SEARCHED)
def test_no_tensor_has_more_error_than_llama_quantize_gives(trained, llama_cpp, tmp_path, dtype):
    theirs, ours = tmp_path / "theirs.gguf", tmp_path / "ours.gguf"
    run(llama_cpp("llama-quantize"), "--pure", trained, theirs, dtype.upper(), 1)
    convert(trained, ours, tensor_types={"blk.*.attn_[qkvo]*": dtype, "*.ffn_[gud]*": dtype})
    exact, peer = matrices(trained), matrices(theirs)
    found = {name: m for name, (kind, m) in matrices(ours).items() if kind == dtype.upper()}
    assert len(found) >= 7
    for name, values in found.items():
        assert peer[name][0] == dtype.upper()
        errors = [relative_error(m, exact[name][1]) for m in (values, peer[name][1])]
        assert errors[0] <= errors[1], name


@pytest.mark.parametrize("dtype", PLAIN)
def test_llama_cpp_runs_each_type_as_we_do(llama, llama_cpp, tmp_path, dtype):
    for name in ("out.gguf", "out.bin"):
        summary = convert(llama, tmp_path / name, dtype="q8_0", tensor_types={MATRICES: dtype})
        assert [kind for kind, _ in summary.tensors.values()].count(dtype) >= 14
    ids, logits = llama_cpp_output(llama_cpp, tmp_path / "out.gguf", PROSE[:80])
    with Decoder(tmp_path / "out.bin") as decoder:
        assert relative_error(logits, decoder.context().feed(ids)) < 0.05


@pytest.mark.parametrize("dtype", SEARCHED)
def test_the_file_is_the_same_on_any_threads_and_isa(tmp_path, dtype):
    weights = np.random.default_rng(0).standard_normal((1100, 512), np.float32)  # several jobs
    save({"w": weights}, tmp_path / "in.bin")
    files = set()
    for threads, isa in enumerate(["portable", *native.supported_isas()[-2:]], 1):
        with native.using_isa(isa):
            convert(tmp_path / "in.bin", tmp_path / "out.bin", dtype=dtype, threads=threads)
        files.add((tmp_path / "out.bin").read_bytes())
    assert len(files) == 1


@pytest.mark.parametrize("dtype", SEARCHED)
@pytest.mark.parametrize(
    ("value", "problem"),
    [(np.nan, "NaN or infinity"), (-np.inf, "NaN or infinity"), (9e8, "overflows the f16 scales")],
)
def test_what_a_type_cannot_hold_is_refused_by_name(tmp_path, dtype, value, problem):
    weights = np.ones((40, 256), np.float32)
    weights[33, 200] = value
    save({"fine": weights[:32], "odd": weights}, tmp_path / "in.bin")
    with pytest.raises(FormatError, match=f"in.bin: tensor 'odd' .*{problem}.*--tensor-type"):
        convert(tmp_path / "in.bin", tmp_path / "out.bin", tensor_types={"*": dtype})
    assert [path.name for path in tmp_path.iterdir()] == ["in.bin"]


@pytest.mark.parametrize("name", ["q6.bin", "q6.gguf"])
def test_quantising_again_works_and_warns(llama, tmp_path, name):
    convert(llama, tmp_path / name, dtype="q6_K")
    convert(tmp_path / name, tmp_path / "floats.bin", dtype="f32")
    with pytest.warns(UserWarning, match="quantised already"):
        convert(tmp_path / name, tmp_path / "again.bin", dtype="q4_k_s")
    convert(tmp_path / "floats.bin", tmp_path / "expected.bin", dtype="q4_k_s")
    with load(tmp_path / "again.bin") as found, load(tmp_path / "expected.bin") as expected:
        name = next(name for name in found if "up" in name)
        np.testing.assert_array_equal(found[name].data, expected[name].data)
