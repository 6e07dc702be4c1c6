import gc
import subprocess
import sys

import gguf
import ml_dtypes
import numpy as np
import pytest
import torch

from llama_convert.convert import convert
from llama_convert.format import FormatError, save
from llama_convert.loader import load, matmul
from llama_convert.loader.torch import Linear, load_state_dict
from support.running import relative_error

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def packed(tmp_path):
    random = np.random.default_rng(0)
    arrays = {"weight": (40, 64), "bias": (40,)}
    save({k: random.standard_normal(s, np.float32) for k, s in arrays.items()}, tmp_path / "f.bin")
    convert(tmp_path / "f.bin", tmp_path / "q.bin", dtype="q8_0")
    return tmp_path / "q.bin"


def test_every_type_arrives_and_writes_stay_private(tmp_path):
    floats = [torch.float64, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2]
    others = [torch.bool, torch.int8, torch.uint16, torch.int64, torch.complex64]
    tensors = {str(dtype): torch.arange(6.0).view(2, 3).to(dtype) for dtype in floats + others}
    tensors |= {"scalar": torch.tensor(2.0).bfloat16(), "empty": torch.zeros(0, 3).bfloat16()}
    tensors["tied"] = tensors["torch.bfloat16"]
    torch.save(tensors, tmp_path / "in.pth")
    convert(tmp_path / "in.pth", tmp_path / "out.bin")
    before = (tmp_path / "out.bin").read_bytes()

    loaded = load_state_dict(tmp_path / "out.bin")
    gc.collect()
    assert loaded.keys() == tensors.keys()
    for name, tensor in tensors.items():
        assert (loaded[name].dtype, loaded[name].shape) == (tensor.dtype, tensor.shape)
        assert loaded[name].tolist() == tensor.tolist()
    loaded["tied"].fill_(9)
    assert loaded["torch.bfloat16"].min() == 9
    assert (tmp_path / "out.bin").read_bytes() == before
    assert torch.equal(load_state_dict(tmp_path / "out.bin")["tied"], tensors["tied"])


@pytest.mark.parametrize("dtype", ["U3", ml_dtypes.float8_e3m4])
def test_a_type_that_torch_lacks_is_named(tmp_path, dtype):
    save({"odd": np.zeros(2, dtype)}, tmp_path / "x.bin")
    with pytest.raises(FormatError, match=r"'odd' .* torch cannot hold"):
        load_state_dict(tmp_path / "x.bin")


def test_opaque_types_are_expanded_with_a_notice(tmp_path):
    kind = gguf.GGMLQuantizationType.TQ2_0
    blocks = gguf.quantize(np.random.default_rng(0).standard_normal((4, 256), np.float32), kind)
    writer = gguf.GGUFWriter(tmp_path / "in.gguf", "llama")
    writer.add_tensor("w", blocks, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    convert(tmp_path / "in.gguf", tmp_path / "out.bin")
    with pytest.warns(UserWarning, match="do not run tq2_0"):
        weight = load_state_dict(tmp_path / "out.bin")["w"]
    np.testing.assert_array_equal(weight.numpy(), gguf.dequantize(blocks, kind))


@pytest.mark.parametrize("shape", [(64,), (0, 64), (3, 64), (2, 5, 64)])
def test_linear_gives_matmuls_bits(packed, shape):
    model = load(packed)
    layer = Linear(model["weight"], model["bias"])
    x = torch.randn(*shape[:-1], 128)[..., ::2]
    np.testing.assert_array_equal(layer(x), matmul(x.numpy(), model["weight"], model["bias"]))
    assert isinstance(layer, torch.nn.Linear)
    assert (layer.in_features, layer.out_features) == (64, 40)


@pytest.mark.skipif(sys.platform != "linux", reason="only torch's Linux wheels use GNU OpenMP")
def test_the_kernels_use_torchs_threads_and_start_none(tmp_path):
    save({"weight": np.random.default_rng(0).standard_normal((1024, 1024))}, tmp_path / "f.bin")
    convert(tmp_path / "f.bin", tmp_path / "q.bin", dtype="q8_0")
    script = """
import os, sys, torch
from llama_convert import native
from llama_convert.loader.torch import Linear, load_state_dict
layer, x = Linear(**load_state_dict(sys.argv[1], layout="portable")), torch.randn(64, 1024)
torch.set_num_threads(1)
alone = layer(x)
torch.set_num_threads(3)
torch.ones(1 << 20).sum()
threads = set(os.listdir("/proc/self/task"))
print(torch.equal(layer(x), alone), set(os.listdir("/proc/self/task")) - threads)
print("late" * native.team_is_resting())
"""
    printed = subprocess.check_output([sys.executable, "-c", script, tmp_path / "q.bin"], text=True)
    if "late" in printed:
        pytest.skip("this host is so busy that the kernels left torch's threads")
    assert printed.strip() == "True set()"


def test_linear_takes_floats_too(packed):
    model = load(packed.with_name("f.bin"))
    layer, x = Linear(model["weight"], model["bias"]), torch.randn(3, 64)
    np.testing.assert_allclose(layer(x), x.numpy() @ model["weight"].T + model["bias"], atol=1e-4)
    layer.weight.zero_()  # the model's array is read-only
    assert model["weight"].any()


def test_linear_refuses_what_does_not_fit(packed):
    model = load(packed)
    with pytest.raises(RuntimeError, match=r"takes \(…, 64\), not shape \(4, 32\)"):
        Linear(model["weight"])(torch.zeros(4, 32))
    with pytest.raises(TypeError, match="multiplies floats"):
        Linear(model["weight"])(torch.zeros(64, dtype=torch.int32))
    with pytest.raises(ValueError, match="has 40 outputs"):
        Linear(model["weight"], torch.zeros(3))
    with pytest.raises(ValueError, match="must be a matrix"):
        Linear(model["bias"])


def test_gradients_pass_through_a_packed_layer(packed):
    layer, x = Linear(**load_state_dict(packed)), torch.randn(2, 3, 64, requires_grad=True)
    with pytest.warns(UserWarning, match="expanded to floats"):
        layer(x).sum().backward()
    torch.testing.assert_close(x.grad, layer.weight.clone().sum(0).expand_as(x))


def test_a_users_own_layer_takes_the_state_dict_copied_or_packed(packed):
    copied, assigned, x = torch.nn.Linear(64, 40), torch.nn.Linear(64, 40), torch.randn(3, 64)
    copied.load_state_dict(load_state_dict(packed))
    np.testing.assert_array_equal(copied.weight.detach(), load(packed)["weight"].dequantize())
    assigned.load_state_dict(load_state_dict(packed), assign=True)
    assert torch.equal(assigned(x), Linear(**load_state_dict(packed))(x))


def test_torchs_own_transformer_layer_stays_right(tmp_path):
    layer = torch.nn.TransformerEncoderLayer(64, 4, 96, batch_first=True).eval()
    torch.save(layer.state_dict(), tmp_path / "in.pth")
    convert(tmp_path / "in.pth", tmp_path / "q.bin", dtype="q8_0")
    x = torch.randn(2, 5, 64)
    with torch.no_grad():
        wanted = layer(x)
        layer.load_state_dict(load_state_dict(tmp_path / "q.bin"), assign=True)
        assert 0 < relative_error(layer(x), wanted) < 0.01


@pytest.mark.parametrize(
    "use",
    [
        lambda w: w[3],
        lambda w: w.T[1:5],
        lambda w: w.detach().t() * 2,
        lambda w: w.double()[...].transpose(0, 1).float() + 1,
        lambda w: w.view(-1),
        lambda w: torch.cat([w, w]),
        lambda w: torch.ones(2, 40) @ w,
        lambda w: w @ w.T,
        lambda w: torch.nn.functional.linear(w, w),
        lambda w: torch.einsum("oi,i->o", w, torch.ones(64)),
        lambda w: torch.addmm(torch.ones(40), torch.ones(2, 64), w.T, alpha=2),
    ],
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_any_other_use_sees_the_dense_values(packed, use, mode):
    weight = load_state_dict(packed)["weight"]
    with mode(), pytest.warns(UserWarning, match="'weight' is used in a way"):
        found = use(weight)
    torch.testing.assert_close(found, use(torch.from_numpy(load(packed)["weight"].dequantize())))


@pytest.mark.parametrize(
    "write",
    [
        lambda w: w.zero_(),
        lambda w: w.data.mul_(2),
        lambda w: w.T.add_(1),
        lambda w: w.__setitem__(0, 1.0),
        lambda w: w.copy_(torch.zeros(40, 64)),
        lambda w: setattr(w, "data", torch.zeros(40, 64)),
        lambda w: torch.add(torch.zeros(40, 64), 1, out=w),
    ],
)
def test_writes_to_a_packed_weight_are_refused(packed, write):
    with pytest.raises(RuntimeError, match="cannot be changed in place"):
        write(load_state_dict(packed)["weight"])


def test_moving_to_another_device_makes_an_ordinary_layer(packed):
    layer = Linear(**load_state_dict(packed)).to("meta")
    assert type(layer.weight) is torch.nn.Parameter
    assert layer(torch.zeros(3, 64, device="meta")).shape == (3, 40)
