"""`verify` passes sound GGUF files, names each fault, and gives commands that mend them."""

import json
import re
import shlex
import subprocess

import gguf
import numpy as np
import pytest

from llama_convert.convert import convert
from llama_convert.convert.reports.gguf_checks import check_gguf
from llama_convert.format.gguf import NUMBERS, TENSOR_TYPES, read_header
from llama_convert.format.inputs import InputFile
from support.gguf_bytes import ARRAY, STRING, gguf_bytes, plain, written
from support.tiny_models import tiny_family, tiny_llama, tiny_mixtral

CODES = {name: code for code, (name, _) in NUMBERS.items()} | {"string": STRING}
TYPE_CODES = {dtype.name: code for code, dtype in TENSOR_TYPES.items()}
CHAT = "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}END{% endfor %}"
TEMPLATE, EOS = "tokenizer.chat_template", "tokenizer.ggml.eos_token_id"
TOKENS, PRE = "tokenizer.ggml.tokens", "tokenizer.ggml.pre"
MTP = "llama.nextn_predict_layers"


class File:
    """A GGUF file's keys and tensors, to be changed and written again without our writer."""

    def __init__(self, path):
        header, content = read_header(InputFile.at(path)), path.read_bytes()
        self.keys, self.types, self.options = header.metadata, header.types, {}
        self.tensors = {
            t.name: (
                TYPE_CODES[t.dtype.name],
                t.shape,
                content[header.data_start + t.offset :][: t.size],
            )
            for t in header.tensors
        }

    def set(self, key, value, kind=None):
        self.keys[key], self.types[key] = value, kind or self.types.get(key, "u32")

    def put(self, name, array):
        self.tensors[name] = plain(name, array.astype("f4"))[1:]

    def drop(self, pattern):
        self.tensors = {n: t for n, t in self.tensors.items() if not re.match(pattern, n)}

    def rename(self, architecture):
        for table in (self.keys, self.types):
            for key in [key for key in table if key.startswith("llama.")]:
                table[key.replace("llama", architecture)] = table.pop(key)
        self.set("general.architecture", architecture)

    def write(self, path):
        def field(key, value):
            kind = self.types[key]
            is_list = kind.endswith("[]")
            return (key, ARRAY, (CODES[kind[:-2]], value)) if is_list else (key, CODES[kind], value)

        tensors = [(name, *rest) for name, rest in self.tensors.items()]
        fields = [field(*item) for item in self.keys.items()]
        return written(path, gguf_bytes(tensors, fields, **self.options))


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sound")
    (template := folder / "chat.jinja").write_text(CHAT.replace("END", "{{ eos_token }}"))
    for name, make in (("dense", tiny_llama), ("mixture", tiny_mixtral)):
        convert(make(folder / name), folder / f"{name}.gguf", dtype="q8_0", chat_template=template)
    return folder


def faults(path):
    return [f"{fault.check}: {fault.problem}" for fault in check_gguf(path).faults]


def with_mtp(file, stated, blocks):
    file.put("blk.1.nextn.eh_proj.weight", np.ones((64, 128)))
    file.set(MTP, stated)
    file.set("llama.block_count", blocks)


def zeroed(file):
    for name, (code, shape, content) in file.tensors.items():
        if name.startswith("blk.1."):
            file.tensors[name] = code, shape, bytes(len(content))


def apart(file):
    for name in [name for name in file.tensors if "_exps" in name]:
        code, (count, *shape), content = file.tensors.pop(name)
        for number, part in enumerate(np.frombuffer(content, "u1").reshape(count, -1)):
            file.tensors[name.replace("_exps", f".{number}")] = code, tuple(shape), part.tobytes()


# These have a command that mends them.
MENDABLE = {
    "a lost MTP layer": (
        lambda f: (f.set("llama.block_count", 3), f.set(MTP, 1)),
        "counts: .*block_count is 3 and .* is 1, .*2 blocks, of which 0 are MTP",
    ),
    "a layer taken for MTP": (lambda f: f.set(MTP, 1), "counts: .*of which 0 are MTP"),
    "too many blocks": (lambda f: f.set("llama.block_count", 5), "counts: .*is 5, .* 2 blocks"),
    "too few blocks": (lambda f: f.set("llama.block_count", 1), "counts: .*is 1, .* 2 blocks"),
    "mixture: too few experts": (lambda f: f.set("llama.expert_count", 4), "counts: .*8 experts"),
    "mixture: experts apart": (apart, "counts: each expert is a tensor"),
    "the first version": (lambda f: f.options.update(version=1), "structure: .*first version"),
    "an odd alignment": (
        lambda f: (f.set("general.alignment", 24), f.options.update(alignment=24)),
        "structure: .*power of two",
    ),
    "a turn that runs on": (
        lambda f: f.set(TEMPLATE, CHAT.replace("END", "\n")),
        "template: .*ends a turn with '<s>', which is not a stop token",
    ),
}
OTHERS = {
    "a hole": (lambda f: f.drop(r"blk\.0\."), "counts: these blocks have no tensors: 0"),
    "a missing tensor": (lambda f: f.drop("blk.1.ffn_up"), "tensors: .*missing .'blk.1.ffn_up"),
    "a wrong shape": (
        lambda f: f.put("blk.0.attn_k.weight", np.ones((64, 64))),
        r"tensors: .*'blk.0.attn_k.weight' has shape \(64, 64\), not \(32, 64\)",
    ),
    "a missing key": (
        lambda f: f.keys.pop("llama.attention.layer_norm_rms_epsilon"),
        "tensors: .*layer_norm_rms_epsilon",
    ),
    "a mistyped key": (lambda f: f.set("llama.block_count", "2", "string"), "structure: .*a u32"),
    "no architecture": (lambda f: f.keys.pop("general.architecture"), "structure: it has no gen"),
    "a long name": (lambda f: f.put("x" * 64, np.ones(1)), "structure: .*over 63 bytes"),
    "an uncounted MTP layer": (lambda f: with_mtp(f, 0, 1), "counts: .*of which 1 are MTP"),
    "mixture: too many used": (lambda f: f.set("llama.expert_used_count", 9), "counts: .*is 9"),
    "NaN": (
        lambda f: f.put("output_norm.weight", np.r_[np.ones(63), np.nan]),
        r"values: .*'output_norm.weight' \(1\)",
    ),
    "an unfinished download": (zeroed, "values: .*only zeros"),
    "a grown embedding": (
        lambda f: [f.put(f"{n}.weight", np.ones((352, 64))) for n in ("token_embd", "output")],
        "vocabulary: it has 320 tokens, but 'token_embd.weight' has 352 rows",
    ),
    "a repeated token": (lambda f: f.keys[TOKENS].__setitem__(-1, "a"), "vocabulary: .*twice: 'a'"),
    "no merges": (lambda f: f.keys.pop("tokenizer.ggml.merges"), "vocabulary: .*no merges"),
    "no tokens": (lambda f: f.keys.pop(TOKENS), "vocabulary: it has no tokenizer"),
    "an id out of range": (lambda f: f.set("tokenizer.ggml.bos_token_id", 320), "vocab.*is 320"),
    "an unknown pre-tokenizer": (lambda f: f.set(PRE, "mine"), "pre-tokenizer: .*'mine' is unk"),
    "no pre-tokenizer": (lambda f: f.keys.pop(PRE), "pre-tokenizer: it names no"),
    "a template's syntax": (lambda f: f.set(TEMPLATE, "{% for %}"), "template: .*SyntaxError"),
    "a template's failure": (lambda f: f.set(TEMPLATE, "{{ a.b.c }}"), "template: .*Undefined"),
    "a template's refusal": (
        lambda f: f.set(TEMPLATE, "{{ raise_exception('no') }}"),
        "template: .*TemplateError: no",
    ),
    "a silent template": (lambda f: f.set(TEMPLATE, "{{ bos_token }}"), "template: .*to write"),
    "another model's template": (
        lambda f: f.set(TEMPLATE, CHAT.replace("END", "<|im_end|>")),
        r"template: .*'<\|im_end\|>', which is not in its vocabulary",
    ),
}


def broken(sound, tmp_path, case):
    file = File(sound / ("mixture.gguf" if case.startswith("mixture") else "dense.gguf"))
    (MENDABLE | OTHERS)[case][0](file)
    return file.write(tmp_path / "it's broken.gguf")


@pytest.mark.parametrize("case", MENDABLE | OTHERS)
def test_each_fault_is_named_alone(sound, tmp_path, case):
    (fault,) = faults(broken(sound, tmp_path, case))
    assert re.match((MENDABLE | OTHERS)[case][1], fault)


@pytest.mark.parametrize("case", MENDABLE)
def test_the_command_that_is_given_mends_it(cli, sound, tmp_path, monkeypatch, case):
    monkeypatch.chdir(tmp_path)
    result = cli("verify", broken(sound, tmp_path, case), "--json")
    verdict = json.loads(result.stdout)
    assert (result.exit_code, verdict["ok"]) == (1, False)
    command = re.findall("`llama-convert ('.*?)`", verdict["findings"][0]["remedy"])[-1]
    assert cli(*shlex.split(command)).exit_code == 0
    assert cli("verify", "NEW.gguf").exit_code == 0


def test_a_sound_file_gets_every_check(cli, sound):
    result = cli("verify", sound / "mixture.gguf")
    assert result.exit_code == 0
    assert result.stdout.splitlines()[1:] == [
        "checked: structure, values, counts, tensors, vocabulary, pre-tokenizer, template"
    ]


def test_an_unknown_family_is_checked_as_far_as_possible(cli, sound, tmp_path):
    file = File(sound / "dense.gguf")
    file.rename("novel")
    file.put("blk.1.nextn.eh_proj.weight", np.ones((64, 128)))
    file.put("v.blk.0.attn_q.input_max", np.array([np.inf]))
    file.set("novel.nextn_predict_layers", 1)
    result = cli("verify", file.write(tmp_path / "a.gguf"))
    assert result.exit_code == 0
    assert "not checked: tensors (the architecture 'novel' is unknown" in result.stdout
    file.drop(r"blk\.0\.")  # which leaves a file of only the MTP layer
    assert not faults(file.write(tmp_path / "mtp.gguf"))
    file.set("novel.block_count", 3)
    assert "counts: " in faults(file.write(tmp_path / "b.gguf"))[0]


@pytest.mark.parametrize(
    "template",
    [
        CHAT.replace("m.content", "m.content[0].text").replace("END", "</s>"),
        CHAT.replace("END", "{% if loop.last %}</s>{% endif %}"),
        "{% if not language %}{{ raise_exception('name a language') }}{% endif %}",
        CHAT.replace("<s>", "").replace("END", "\n"),
        "chatml",
    ],
    ids=["parts", "a stop at the end", "for one task", "plain text", "a name"],
)
def test_unusual_templates_are_no_faults(sound, tmp_path, template):
    file = File(sound / "dense.gguf")
    file.set(TEMPLATE, template)
    assert not faults(file.write(tmp_path / "a.gguf"))


KNOWN_TO_GGUF = [
    n for n, t in gguf.GGMLQuantizationType.__members__.items() if t in gguf.quants._type_traits
]


@pytest.mark.parametrize("name", sorted({*KNOWN_TO_GGUF, "F16", "F32"} - {"MXFP4", "NVFP4"}))
def test_values_are_faults_just_where_the_gguf_package_decodes_them_as_not_finite(tmp_path, name):
    """Each block has 0xFF in some bytes, which is NaN only where it covers a scale."""
    kind = gguf.GGMLQuantizationType[name]
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.full((size + 1, size), 0x11, "u1")
    for at in range(size):
        blocks[at, at : at + 4] = 0xFF
    tensors = [(f"t{n}", int(kind), (weights,), block.tobytes()) for n, block in enumerate(blocks)]
    with np.errstate(all="ignore"):
        wanted = ~np.isfinite(gguf.quants.dequantize(blocks, kind)).all(axis=1)
    assert wanted.any() and not wanted.all()
    assert not faults(
        written(
            tmp_path / "a.gguf",
            gguf_bytes([t for t, bad in zip(tensors, wanted, strict=True) if not bad]),
        )
    )
    for at in np.flatnonzero(wanted):
        assert "NaN" in faults(written(tmp_path / "a.gguf", gguf_bytes([tensors[at]])))[0]


@pytest.mark.parametrize("order", "<>")
def test_a_value_far_into_a_tensor_is_found(tmp_path, order):
    values = np.full(3 << 20, 0.1245, f"{order}f2")  # with its bytes swapped, that would be NaN
    values[-1] = -np.inf
    path = written(tmp_path / "a.gguf", gguf_bytes([plain("w", values)], order=order))
    assert faults(path) == ["values: values or scales are NaN or infinite in 'w' (1)"]


def test_every_part_of_a_split_file_is_read(sound, tmp_path):
    convert(sound / "dense.gguf", tmp_path / "a.gguf", dtype="f32", max_shard_size="200K")
    first, *_, last = parts = sorted(tmp_path.glob("*.gguf"))
    verdict = check_gguf(last)
    assert (verdict.findings, verdict.parts) == ([], len(parts))
    last.write_bytes(last.read_bytes()[:-4] + b"\xff" * 4)
    assert "NaN" in faults(first)[0]
    last.write_bytes(last.read_bytes()[:-100])
    assert f"{last}: truncated" in faults(first)[0]
    last.unlink()
    assert f"starting with {last.name}" in faults(first)[0]


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"<!DOCTYPE html>", "web page"), (b"", "truncated"), (bytes(99), "not a GGUF file")],
)
def test_a_failed_download(cli, tmp_path, content, cause):
    result = cli("verify", written(tmp_path / "a.gguf", content), "--json")
    assert (result.exit_code, cause in json.loads(result.stdout)["error"]) == (1, True)


def test_a_long_list_of_strings_is_read_across_buffers(tmp_path):
    texts = [f"é{n}" * (n % 9) for n in range(20_000)]
    texts[5000] = "x" * 100_000
    content = gguf_bytes(fields=[("a", ARRAY, (STRING, texts)), ("b", STRING, "next")])
    header = read_header(InputFile.at(written(tmp_path / "a.gguf", content)))
    assert header.metadata == {"a": texts, "b": "next"}
    assert "truncated" in faults(written(tmp_path / "a.gguf", content[:-3000]))[0]


def test_a_bert_needs_no_token_types(tmp_path):
    convert(tiny_family(tmp_path / "m", "bert"), path := tmp_path / "a.gguf")
    file = File(path)
    del file.tensors["token_types.weight"]
    assert not faults(file.write(path))


def test_adapters_and_vision_files(tmp_path):
    def checked(fields, **shapes):
        tensors = [plain(n.replace("__", "."), np.ones(s, "f4")) for n, s in shapes.items()]
        fields = [(key, STRING if isinstance(v, str) else 4, v) for key, v in fields.items()]
        return faults(written(tmp_path / "a.gguf", gguf_bytes(tensors, fields)))

    lora = {"general.architecture": "llama", "general.type": "adapter", "adapter.type": "lora"}
    embedding = {"token_embd__weight__lora_a": (320, 4), "token_embd__weight__lora_b": (64, 4)}
    assert not checked(lora, w__lora_a=(4, 64), w__lora_b=(32, 4), **embedding)
    assert "differ in rank" in checked(lora, w__lora_a=(4, 64), w__lora_b=(32, 8))[0]
    assert "is missing" in checked(lora, w__lora_a=(4, 64))[0]
    clip = {"general.architecture": "clip", "clip.vision.block_count": 2}
    assert not checked(clip, v__blk__0__ln1=(8,), v__blk__1__ln1=(8,))
    assert "block_count is 2" in checked(clip, v__blk__0__ln1=(8,))[0]


def test_what_llama_cpps_quantiser_and_splitter_write_is_sound(llama_cpp, tmp_path):
    folder = tiny_llama(tmp_path / "m", hidden_size=256, intermediate_size=256)
    convert(folder, floats := tmp_path / "f.gguf")
    output = tmp_path / "q.gguf"
    for mix in ("Q2_K", "Q3_K_L", "Q5_1", "IQ4_XS", "TQ1_0", "MXFP4_MOE"):
        command = [llama_cpp("llama-quantize"), floats, output, mix, "1"]
        subprocess.run(command, check=True, capture_output=True)
        assert not check_gguf(output).findings
    options = ["--split-max-tensors", "8", "--no-tensor-first-split", output, tmp_path / "s"]
    subprocess.run([llama_cpp("llama-gguf-split"), *options], check=True, capture_output=True)
    verdict = check_gguf(min(tmp_path.glob("s-*")))
    assert (verdict.findings, verdict.parts, "tensors" in verdict.checked) == ([], 4, True)
