"""Every way that torch can store a tensor's values, in both of its containers."""

import io
import pickle
import sys
import tarfile
import warnings
import zipfile
from unittest import mock

import numpy as np
import pytest
import torch

from llama_convert.convert.sources import open_source
from support.source_files import assert_converts, assert_refused, write_zip, zip_members

DTYPES = """bool uint8 int8 int16 int32 int64 uint16 uint32 uint64 float16 bfloat16 float32 float64
complex32 complex64 complex128 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz
float8_e8m0fnu float4_e2m1fn_x2""".split()  # noqa: SIM905

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore:ComplexHalf")


@pytest.fixture(params=["zip", "legacy"])
def save(request, tmp_path):
    def write(value, **options):
        path = tmp_path / "in.pth"
        torch.save(value, path, _use_new_zipfile_serialization=request.param == "zip", **options)
        return path

    return write


def noise(name, *shape):
    dtype = getattr(torch, name)
    top = 2 if name == "bool" else 256
    return torch.randint(top, (*shape[:-1], shape[-1] * dtype.itemsize), dtype=torch.uint8).view(
        dtype
    )


def weights():
    return {"a.weight": torch.randn(40, 30), "a.bias": torch.randn(40).half()}


def zipped(tmp_path, value):
    torch.save(value, tmp_path / "in.pth")
    return tmp_path / "in.pth"


class Call:
    def __init__(self, function, *args):
        self.call = function, args

    def __reduce__(self):
        return self.call


class Tagged(torch.Tensor):
    pass


class Wrapper(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, *args, **kwargs):
        return NotImplemented


def test_every_dtype(save):
    tensors = {name: noise(name, 4, 6)[1:] for name in DTYPES}
    assert_converts(save(tensors), tensors)


@pytest.mark.parametrize("protocol", [1, 2, 3, 4, 5])
def test_pickle_protocols(save, protocol):
    tensors = torch.nn.BatchNorm1d(3).state_dict()
    assert assert_converts(save(tensors, pickle_protocol=protocol), tensors).left_out == []


def test_views(save):
    base = torch.randn(6, 8, 10)
    tensors = {
        "permuted": base.permute(2, 0, 1),
        "stepped": base[1::2, ::3, 2:7],
        "expanded": base[0, :, :1].expand(3, 8, 5),
        "overlapping": base.flatten().unfold(0, 7, 2),
        "diagonal": base[2].diagonal(),
        "scalar": base[1, 2, 3],
        "empty": base[:, :0],
    }
    assert_converts(save(tensors), tensors)


def test_only_the_same_view_is_tied(save):
    square = torch.randn(4, 4)
    views = {"a": square, "b": torch.nn.Parameter(square), "c": square.T, "d": square.clone()}
    tensors = open_source(save(views)).tensors
    assert [tensors[name] == tensors["a"] for name in views] == [True, True, False, False]


def test_pending_conjugation_and_negation(save):
    tensors = {}
    for dtype in (torch.complex64, torch.complex128):
        z = torch.randn(3, 5, dtype=torch.complex64).to(dtype)
        views = {"": z, "conj": z.conj(), "H": z.mH, "neg": z._neg_view()}
        tensors |= {f"{dtype}{k}": v for k, v in (views | {"both": z.conj()._neg_view()}).items()}
    tensors["imag"] = torch.randn(4, dtype=torch.complex64).conj().imag
    tensors["integers"] = torch.arange(-3, 4)._neg_view()
    tensors["scalar"] = torch.tensor(1.5, dtype=torch.bfloat16)._neg_view()
    expected = {name: tensor.resolve_conj().resolve_neg() for name, tensor in tensors.items()}
    half = torch.randn(4, 2).half()  # torch cannot resolve these itself
    tensors["half"] = torch.view_as_complex(half).conj()
    expected["half"] = torch.view_as_complex(half * torch.tensor([1, -1]))
    assert_converts(save(tensors), expected)


def test_quantised_tensors_give_their_values(save):
    x, scales, zeros = torch.randn(5, 7), torch.rand(7).double() / 10, torch.arange(7)
    with warnings.catch_warnings(action="ignore"):
        tensors = {
            "qint8": torch.quantize_per_tensor(x, 0.03, -2, torch.qint8),
            "quint8": torch.quantize_per_tensor(x, 0.03, 100, torch.quint8).t(),
            "qint32": torch.quantize_per_tensor(x, 1e-5, 7, torch.qint32),
            "channels": torch.quantize_per_channel(x, scales, zeros, 1, torch.qint8),
            "float": torch.quantize_per_channel(x, scales.float(), zeros + 0.5, 1, torch.quint8),
        }
    with pytest.warns(UserWarning, match="quantised tensors are read as f32"):
        assert_converts(save(tensors), {name: q.dequantize() for name, q in tensors.items()})


def test_subclasses_attributes_and_bare_storages(save):
    plain = torch.randn(3, 2)
    noted, parameter = plain.clone(), torch.nn.Parameter(plain.clone())
    noted.note = parameter.main_grad = torch.ones(9)
    tensors = {"sub": plain.as_subclass(Tagged), "noted": noted, "parameter": parameter}
    storage = torch.arange(5, dtype=torch.uint8)
    expected = dict.fromkeys(tensors, plain) | {"storage": storage}
    assert_converts(save(tensors | {"storage": storage.untyped_storage()}), expected)


def test_tensors_saved_from_other_devices(save):
    x, utils = torch.randn(3, 4).bfloat16(), torch._utils
    saved = {
        "copy": Call(utils._rebuild_device_tensor_from_cpu_tensor, x, x.dtype, "xla:0", False),
        "numpy": Call(utils._rebuild_xla_tensor, x.float().numpy(), x.dtype, "xla:0", False),
        "gpu": x,
    }
    with mock.patch("torch.serialization.location_tag", return_value="cuda:1"):
        assert_converts(save(saved), dict.fromkeys(saved, x))


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_numpy_arrays(save, protocol):
    values = np.random.default_rng(0).normal(size=(3, 5))
    arrays = {
        "c": values.astype("f4"),
        "fortran": np.asfortranarray(values),
        "big": values.astype(">c8"),
        "mask": values > 0,
        "empty": np.zeros((0, 2), "i2"),
        "scalar": np.array(3),
    }
    path = save({**arrays, "loss": np.float32(1)}, pickle_protocol=protocol)
    assert assert_converts(path, arrays).left_out == ["loss"]


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: torch.eye(3).to_sparse(), "sparse"),
        (lambda: torch.eye(3).to_sparse_csr(), "sparse"),
        (lambda: torch.nn.Parameter(torch.empty(3, device="meta")), "meta device"),
        (lambda: torch.nn.LazyLinear(3).weight, "no data"),
        (lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]), "nested"),
        (lambda: torch.Tensor._make_wrapper_subclass(Wrapper, (2,)), "Wrapper"),
        (lambda: torch.empty(2, dtype=torch.bits8), "torch.bits8"),
        (lambda: torch.quantize_per_tensor(torch.ones(4), 1.0, 0, torch.quint4x2), "QUInt4x2"),
        (lambda: Call(abs, torch.ones(2)), "abs"),
        (lambda: np.array([None]), "plain numbers"),
    ],
)
def test_unrecoverable_tensor_is_named_unless_it_is_side_data(tmp_path, make, cause):
    with warnings.catch_warnings(action="ignore"):
        odd, model = make(), weights()
    assert_refused(zipped(tmp_path, model | {"odd.weight": odd}), "in.pth", "'odd.weight'", cause)
    result = assert_converts(zipped(tmp_path, {"model": model, "odd": odd}), model)
    assert result.left_out == ["odd (1 tensor)"]


def test_nothing_named_in_the_file_is_imported_or_called(save, tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("class Planted: pass")
    monkeypatch.syspath_prepend(tmp_path)
    model, marker = weights(), tmp_path / "marker"
    planted = __import__("planted").Planted()
    path = save({"model": model, "a": Call(open, str(marker), "x"), "b": planted})
    del sys.modules["planted"]
    assert assert_converts(path, model).left_out == ["a", "b"]
    assert not marker.exists()
    assert "planted" not in sys.modules


@pytest.mark.parametrize("method", [0, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
@pytest.mark.parametrize("folder", ["", "modèle/", "outer/inner/"])
def test_rezipped(tmp_path, method, folder):
    model = weights()
    members = {"__MACOSX/x/data.pkl": b"junk", folder + "data/": b"", folder + ".DS_Store": b"1"}
    for name, content in zip_members(zipped(tmp_path, model)).items():
        members[folder + name.partition("/")[2]] = content
    assert_converts(write_zip(tmp_path / "again.zip", members, method), model)


@pytest.mark.parametrize(
    "name", ["int8", "bfloat16", "uint32", "float64", "complex32", "complex64"]
)
def test_big_endian_zip(tmp_path, name):
    tensor = noise(name, 4, 6)
    members = zip_members(zipped(tmp_path, {"w": tensor, "part": tensor[1:, 2:]}))
    width = tensor.dtype.itemsize // (1 + tensor.is_complex())
    members["in/byteorder"] = b"big"
    members["in/data/0"] = np.frombuffer(members["in/data/0"], f"u{width}").byteswap().tobytes()
    path = write_zip(tmp_path / "big.pth", members)
    assert_converts(path, {"w": tensor, "part": tensor[1:, 2:]})


def test_legacy_file_from_a_big_endian_machine_holds_little_endian_data(tmp_path):
    model, path = weights(), tmp_path / "in.pth"
    with mock.patch("sys.byteorder", "big"):
        torch.save(model, path, _use_new_zipfile_serialization=False)
    assert b"little_endianq\x02" + pickle.NEWFALSE in path.read_bytes()
    assert_converts(path, torch.load(path))


def test_python_2_checkpoint_with_a_storage_view(tmp_path):
    storage = b"(U\7storagectorch\nFloatStorage\nU\0017U\3cpuK\6(U\0018K\2K\4ttQ"
    tensor = b"ctorch._utils\n_rebuild_tensor\n(" + storage + b"K\1K\3\x85K\1\x85tR"
    table = b"\x80\2ccollections\nOrderedDict\nq\1]](U\3w\xc3\xa9" + tensor + b"ea\x85R."
    head = b"".join(pickle.dumps(v, 2) for v in (torch.serialization.MAGIC_NUMBER, 1001, {}))
    data = np.int64(6).tobytes() + np.arange(6, dtype="f4").tobytes()
    (path := tmp_path / "old.pth").write_bytes(head + table + pickle.dumps(["7"], 2) + data)
    assert_converts(path, {"wé": np.array([3, 4, 5], "f4")})


def test_damage_is_caught_by_the_crc_even_outside_a_view(tmp_path):
    base = torch.randn(100)
    path = zipped(tmp_path, {"w": base[:10]})
    content = bytearray(path.read_bytes())
    content[content.index(base[90:].numpy().tobytes())] ^= 1
    path.write_bytes(content)
    assert_refused(path, "'w'", "CRC")


def test_saved_without_crcs(tmp_path):
    model = weights()
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        path = zipped(tmp_path, model)
    with zipfile.ZipFile(path) as archive:
        assert archive.getinfo("in/data/0").CRC == 0
    assert_converts(path, model)


def test_saved_without_data(tmp_path):
    with torch.serialization.skip_data():
        path = zipped(tmp_path, weights())
    assert_refused(path, "in.pth", "a.")


def test_missing_and_short_storages(tmp_path):
    members = zip_members(zipped(tmp_path, weights()))
    members["in/data/0"] = members["in/data/0"][:-4]
    assert_refused(write_zip(tmp_path / "a.pth", members), "'a.weight'", "4800", "4796")
    del members["in/data/0"]
    assert_refused(write_zip(tmp_path / "a.pth", members), "'a.weight'", "missing")


def test_every_truncation_is_called_one(save):
    path = save(weights())
    content = path.read_bytes()
    for size in (*range(1, 500, 13), len(content) // 2, len(content) - 1):
        path.write_bytes(content[:size])
        assert_refused(path, "in.pth", "truncated")


def test_torchscript_and_tar_are_refused_by_name(tmp_path):
    with warnings.catch_warnings(action="ignore"):
        torch.jit.save(torch.jit.trace(torch.nn.Linear(2, 2), torch.ones(2)), tmp_path / "a.pt")
    assert_refused(tmp_path / "a.pt", "TorchScript", "state_dict()")
    with tarfile.open(tmp_path / "b.pth", "w") as archive:
        archive.addfile(tarfile.TarInfo("sys_info"), io.BytesIO())
    assert_refused(tmp_path / "b.pth", "PyTorch tar checkpoint", "torch.load")


def test_ungathered_zero3_save_is_refused(save):
    model = {f"layer{i}.weight": torch.zeros(0) for i in range(4)} | weights()
    assert_refused(save(model), "4 of 5 weights are empty", "ZeRO-3", "--partial")
    with pytest.warns(UserWarning, match="4 of 5 weights are empty.*ZeRO-3"):
        assert_converts(save(model), model, partial=True)
