"""--calibrate, with the model's own text and with a file."""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import suppress

import numpy as np
import pytest

from llama_convert.convert import convert
from llama_convert.convert.calibration import texts
from llama_convert.convert.calibration.layerwise import OnRuntime
from llama_convert.format import FormatError
from llama_convert.loader import load
from llama_convert.runtime import Decoder
from support.block_types import PRODUCED
from support.calibrating import CALIBRATION_TEXT, UNSEEN_TEXT, changed, kl, model_of
from support.commands import COMMAND, RUN_MAIN
from support.oracle import llama_cpp_output, relative_error
from support.tiny_models import DECODERS, tiny_family, tiny_llama

DOWN = "model.layers.1.mlp.down_proj.weight"


@pytest.mark.parametrize("family", DECODERS)
def test_every_family_gets_closer_in_the_same_size(tmp_path, text, family):
    folder = tiny_family(tmp_path / "model", family)
    plain = convert(folder, tmp_path / "plain.gguf", dtype="q4_0")
    calibrated = convert(folder, tmp_path / "calibrated.gguf", dtype="q4_0", calibrate=text)
    assert calibrated.tensors == plain.tensors
    # With random weights, the delta rule magnifies any error, whatever its direction.
    share = 0.9 if family in ("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next") else 0.8
    assert kl(folder, tmp_path / "calibrated.gguf") < share * kl(folder, tmp_path / "plain.gguf")


@pytest.mark.parametrize("dtype", PRODUCED)
def test_llama_cpp_runs_every_type_and_the_head_is_calibrated(
    wide, text, llama_cpp, tmp_path, dtype
):
    types = {"*_proj.weight": dtype, "lm_head.weight": dtype}
    convert(wide, tmp_path / "plain.bin", tensor_types=types)
    for name in ("out.bin", "out.gguf"):
        convert(wide, tmp_path / name, tensor_types=types, calibrate=text)
    with load(tmp_path / "plain.bin") as plain, load(tmp_path / "out.bin") as found:
        for name in (name for name in found if name.endswith(("_proj.weight", "head.weight"))):
            assert not np.array_equal(found[name].data, plain[name].data), name
    ids, logits = llama_cpp_output(llama_cpp, tmp_path / "out.gguf", UNSEEN_TEXT[:80])
    with Decoder(tmp_path / "out.bin") as decoder:
        assert relative_error(logits, decoder.context().feed(ids)) < 0.05


@pytest.mark.parametrize("name", ["model.bin", "model.gguf"])
def test_any_source_calibrates_on_its_own_text(llama, tmp_path, name):
    convert(llama, tmp_path / name)
    convert(tmp_path / name, tmp_path / "plain.bin", dtype="q4_0")
    summary = convert(tmp_path / name, tmp_path / "out.bin", dtype="q4_0", calibrate="self")
    assert any("that the model wrote" in notice for notice in summary.notices)
    assert kl(llama, tmp_path / "out.bin") < 0.9 * kl(llama, tmp_path / "plain.bin")


def test_a_chat_model_writes_some_of_its_text_in_its_template(llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "chat")
    template = "{% for m in messages %}<s>{{ m.role }} says: {{ m.content }}</s>{% endfor %}"
    (folder / "chat_template.jinja").write_text(template)
    model = model_of(folder)
    written = texts.write_text(model, 2048)
    rows = [model.text.detokenize(row.tolist()) for row in written.calibration]
    assert 0 < sum("user says:" in row[:20] for row in rows) < len(rows) / 2
    assert len({row.tobytes() for row in (*written.calibration, *written.held_out)}) > len(rows)


def test_the_held_out_text_is_not_calibrated_on(llama, text):
    model = model_of(llama)
    calibration, held_out = (np.concatenate(part) for part in texts.read_text(text, model))
    assert [*calibration, *held_out] == model.text.tokenize(CALIBRATION_TEXT.strip())


def test_a_long_file_is_sampled_from_end_to_end(llama, tmp_path):
    (tmp_path / "long.txt").write_text("a " * 500_000 + "z " * 500_000)
    model = model_of(llama)
    windows = texts.read_text(tmp_path / "long.txt", model).calibration
    assert sum(map(len, windows)) <= texts.MOST_TOKENS
    assert ["z" in model.text.detokenize(windows[n].tolist()) for n in (0, -1)] == [False, True]


def test_the_summary_ends_with_the_quality_that_diff_finds(llama, text, tmp_path, cli):
    options = (llama, tmp_path / "out.gguf", "--dtype", "q4_0", "--calibrate", text, "--force")
    last = cli(*options).stdout.splitlines()[-1]
    printed = re.search(r"held-out tokens: KL divergence (\S+), top-1 agreement \S+%", last)
    quality = json.loads(cli(*options, "--json").stdout)["quality"]
    assert float(printed[1]) == pytest.approx(quality["kl_divergence"], rel=1e-3)
    model = model_of(llama)
    windows = (model.text.detokenize(w.tolist()) for w in texts.read_text(text, model).held_out)
    found = np.mean([kl(llama, tmp_path / "out.gguf", window) for window in windows])
    assert quality["kl_divergence"] == pytest.approx(found, rel=0.05)
    assert 0.5 < quality["top1_agreement"] < 1


@pytest.mark.parametrize("options", [{"dtype": "q4_k_m", "calibrate": "self"}, {"size": "600K"}])
def test_a_rerun_gives_the_same_bytes_on_any_threads(wide, tmp_path, options):
    for threads in (1, 3):
        convert(wide, tmp_path / f"{threads}.bin", threads=threads, **options)
    assert (tmp_path / "1.bin").read_bytes() == (tmp_path / "3.bin").read_bytes()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["1.bin", "3.bin"]


def test_dask_rounds_to_the_same_bytes(wide, text, tmp_path):
    distributed = pytest.importorskip("distributed")
    local = {"n_workers": 1, "host": "127.0.0.1", "dashboard_address": None}
    options = {"dtype": "q4_k_m", "calibrate": text}
    convert(wide, tmp_path / "local.bin", **options)
    with distributed.LocalCluster(**local) as cluster, distributed.Client(cluster) as client:
        convert(wide, tmp_path / "remote.bin", executor=client.get_executor(pure=False), **options)
        (modules,) = client.run(lambda: list(sys.modules)).values()
    assert "llama_convert.convert.calibration.gptq" in modules
    assert (tmp_path / "remote.bin").read_bytes() == (tmp_path / "local.bin").read_bytes()


def test_torch_is_not_needed(llama, tmp_path):
    blocked = f"import sys; sys.modules.update(torch=None, transformers=None); {RUN_MAIN}"
    command = [sys.executable, "-c", blocked, llama, tmp_path / "out.gguf", "--size", "80K"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert "KL divergence" in done.stdout, done.stderr


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_a_terminal_shows_the_time_left(llama, text, tmp_path):
    import termios

    screen, terminal = os.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    command = [*COMMAND, llama, tmp_path / "out.bin", "--size", "80K", "--calibrate", text]
    settings, shown = os.environ | {"TQDM_MININTERVAL": "0"}, b""
    with subprocess.Popen(command, stderr=terminal, stdout=terminal, env=settings):
        os.close(terminal)
        with suppress(OSError):  # which is how Linux ends a terminal's output
            while chunk := os.read(screen, 4096):
                shown += chunk
    os.close(screen)
    for title in (b"measuring", b"calibrating"):
        assert re.search(title + rb": +\d+%[^\r]*<\d\d:\d\d", shown)


@pytest.mark.parametrize("fused", [False, True])
def test_experts_that_see_few_tokens_fall_back_and_are_counted(text, tmp_path, fused):
    settings = {"num_local_experts": 96, "num_hidden_layers": 1, "num_experts_per_tok": 1}
    folder = tiny_family(tmp_path / "model", "mixtral", fused=fused, **settings)
    convert(folder, tmp_path / "plain.bin", dtype="q4_0")
    summary = convert(folder, tmp_path / "out.bin", dtype="q4_0", calibrate=text)
    counts = re.search(r"(\d+) of 96 experts.* (\d+) fell back.* (\d+) to plain", str(summary))
    fell_back, diagonal, plain = map(int, counts.groups())
    assert diagonal + plain <= fell_back < 96 and diagonal and plain

    def down_matrices(path):
        convert(path, path.with_suffix(".npz"), dtype="f32")
        with np.load(path.with_suffix(".npz")) as tensors:
            names = sorted(name for name in tensors if re.search(r"\.w2\.|down_proj", name))
            return np.reshape([tensors[name] for name in names], (96, -1))

    same = down_matrices(tmp_path / "plain.bin") == down_matrices(tmp_path / "out.bin")
    assert same.all(axis=1).sum() == plain


@pytest.mark.parametrize(
    "content",
    [CALIBRATION_TEXT.encode("utf-8-sig"), CALIBRATION_TEXT.replace("\n", "\r\n").encode()],
    ids=["BOM", "CRLF"],
)
def test_text_saved_on_windows_gives_the_same_tokens(llama, text, tmp_path, content):
    (tmp_path / "saved.txt").write_bytes(content)
    found, expected = (texts.read_text(p, model_of(llama)) for p in (tmp_path / "saved.txt", text))
    np.testing.assert_equal(found, expected)


def assert_refused(cli, folder, source, options, message):
    before = set(folder.iterdir())
    result = cli(source, folder / "out.gguf", *options)
    assert result.exit_code and re.search(message, result.stderr), result.output
    assert set(folder.iterdir()) == before


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "too short.* 0 tokens and needs 512"),
        (b"A few words.", "too short.*--calibrate builtin"),
        ("caf\xe9 ".encode("latin-1") * 999, "byte 3 is not UTF-8"),
        (CALIBRATION_TEXT.encode("utf-16-le"), "save it as UTF-8"),
        (None, "No such file"),
    ],
    ids=["empty", "short", "Latin-1", "UTF-16", "missing"],
)
def test_bad_text_is_refused_before_the_model_runs(
    llama, tmp_path, cli, monkeypatch, content, message
):
    monkeypatch.delattr(OnRuntime, "embed")
    if content is not None:
        (tmp_path / "bad.txt").write_bytes(content)
    options = ("--dtype", "q4_0", "--calibrate", tmp_path / "bad.txt")
    assert_refused(cli, tmp_path, llama, options, f"(?=.*bad.txt).*{message}")


def test_a_text_past_the_limit_is_refused_and_not_cut(llama, tmp_path, cli, monkeypatch):
    monkeypatch.setattr("llama_convert.convert.calibration.texts._MAX_FILE_BYTES", 1 << 20)
    (tmp_path / "long.txt").write_bytes(b"word " * (1 << 18))
    options = ("--dtype", "q4_0", "--calibrate", tmp_path / "long.txt")
    assert_refused(cli, tmp_path, llama, options, "long.txt.*give a part of it")


def test_a_model_that_cannot_be_run_is_sent_to_imatrix(refused, tmp_path, cli):
    encoder = tiny_family(tmp_path / "encoder", "bert")
    np.savez(tmp_path / "bare.npz", w=np.ones((64, 64), np.float32))
    for source in (refused, encoder, tmp_path / "bare.npz"):
        options = ("--dtype", "q4_0", "--calibrate", "self", "--to", "llama-convert")
        assert_refused(cli, tmp_path, source, options, "cannot calibrate.*use --imatrix")


@pytest.mark.parametrize("own_text", [False, True])
@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        (DOWN, np.nan, f"'{DOWN}' holds NaN"),
        ("model.norm.weight", np.inf, "'model.norm.weight' holds NaN|not finite"),
        ("model.layers.1.post_attention_layernorm.weight", 1e30, "not finite"),
        ("model.layers.0.input_layernorm.weight", 1e9, "not finite"),
    ],
)
def test_activations_that_are_not_finite_are_refused(
    llama, text, tmp_path, cli, own_text, name, value, message
):
    folder = changed(llama, tmp_path / "model", lambda tensors: tensors[name].fill(value))
    options = ("--dtype", "q4_0", "--calibrate", "self" if own_text else text)
    assert_refused(cli, tmp_path, folder, options, message)


def test_a_tokenizer_of_another_model_is_refused(text, tmp_path):
    folder = tiny_llama(tmp_path / "model", vocab_size=288)
    with pytest.raises(FormatError, match="has only 288"):
        convert(folder, tmp_path / "out.bin", dtype="q4_0", calibrate=text)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--calibrate", "self"), "no tensor is being rounded"),
        (("--calibrate", "self", "--dtype", "f16"), "no tensor is being rounded"),
        (("--calibrate", "self", "--imatrix", "x", "--dtype", "q4_0"), "use only one"),
        (("--size", "1M", "--dtype", "q4_0"), "leave out --dtype"),
    ],
)
def test_options_that_contradict_are_refused(llama, tmp_path, cli, options, message):
    assert_refused(cli, tmp_path, llama, options, message)
