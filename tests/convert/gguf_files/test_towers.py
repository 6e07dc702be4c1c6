"""Multimodal models to a pair of GGUF files and back, against llama.cpp and transformers."""

import json
import os
import re
import shutil
import subprocess

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from llama_convert.convert import convert, package
from llama_convert.format import FormatError
from llama_convert.models.towers import FILES_KEY, MULTIMODAL
from support.adapters import edit_json, save_adapter
from support.gguf_llamas import read_gguf
from support.oracle import is_before_1_0, relative_error, skip_before_1_0
from support.running import TOKENS, outputs, pretrained
from support.tiny_models import FAMILY_ROWS, UNRUN_ROWS, VOCABULARY, WRAPPED_ROWS, save_tiny

pytestmark = pytest.mark.filterwarnings("ignore:.*llama.cpp")

SIDE, PATCH = 48, 4
PIXELS = np.random.default_rng(0).integers(0, 256, (SIDE, SIDE, 3), np.uint8)
LEVELS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.2, 0.25]}
SIZES = {"hidden_size": 32, "intermediate_size": 96, "patch_size": PATCH, "initializer_range": 0.1}
VIT = SIZES | {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": SIDE}
QWEN = SIZES | {"depth": 3, "num_heads": 2, "out_hidden_size": 64}
QWEN3 = QWEN | {"num_position_embeddings": (SIDE // PATCH) ** 2}
GEMMA4 = {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 16}
GEMMA4 |= {"use_clipped_linears": True, "standardize": True}
AUDIO = {
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "output_proj_dims": 96,
}
# model_type: the language model's family, the image encoder's settings, and the outer ones.
ROWS = {
    "idefics3": ("llama", VIT, {"scale_factor": 3, "pad_token_id": None}),
    # llama.cpp takes ffn_up and ffn_down to be swapped if they are square.
    "smolvlm": ("llama", VIT | {"intermediate_size": 32}, {"pad_token_id": None}),
    "gemma3": ("gemma3_text", VIT, {"mm_tokens_per_image": 16}),
    "gemma4": ("gemma4_text", VIT | GEMMA4, {"audio_config": AUDIO}),
    "qwen2_5_vl": ("qwen2_5_vl_text", QWEN | {"fullatt_block_indexes": [2]}, {}),
    "qwen3_vl": ("qwen3_vl_text", QWEN3 | {"deepstack_visual_indexes": [1]}, {}),
    "qwen3_vl_moe": ("qwen3_vl_moe_text", QWEN3 | {"deepstack_visual_indexes": [0]}, {}),
    "qwen3_5": ("qwen3_5_text", QWEN3, {}),
    "qwen3_5_moe": ("qwen3_5_moe_text", QWEN3, {}),
    "qwen4_exp": ("qwen4_exp_text", QWEN3, {}),
    "qwen4_moe": ("qwen4_moe_text", QWEN3, {}),
    "mistral3": ("mistral", VIT | {"hidden_act": "silu", "num_hidden_layers": 3}, {}),
}
MARKERS = ["[IMG_BREAK]", "[IMG_END]", "<fake_token_around_image>", "<global-img>", "\n\n"]


def tiny_multimodal(folder, model_type, *, vision=None, outer=None, **options):
    family, usual, usual_outer = ROWS[model_type]
    model = MULTIMODAL[model_type]
    markers = [*model.tokens.values(), *MARKERS]
    ids = {key: VOCABULARY + markers.index(text) for key, text in model.tokens.items()}
    text = (FAMILY_ROWS | WRAPPED_ROWS | UNRUN_ROWS)[family][1] | {
        "vocab_size": VOCABULARY + len(markers)
    }
    if "vocab_size_per_layer_input" in text:
        text |= {"vocab_size_per_layer_input": text["vocab_size"], "pad_token_id": 0}
    settings = {"text_config": text, "vision_config": usual | (vision or {})} | ids
    settings |= usual_outer | (outer or {})
    save_tiny(folder, f"{model.name}ForConditionalGeneration", settings, **options)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(markers, special_tokens=True)
    tokenizer.save_pretrained(folder)
    levels = {"do_normalize": False} if model_type == "gemma4" else LEVELS
    (folder / "preprocessor_config.json").write_text(json.dumps(levels))

    # These start out as zeros or infinities, which would hide a mistake.
    tensors, random = load_file(folder / "model.safetensors"), torch.Generator().manual_seed(0)
    for name, tensor in tensors.items():
        if name.endswith(("_min", "_max")):
            tensor.fill_(1.5 if name.endswith("_max") else -1.25)
        elif name.endswith(("projection_weight", "embedding_table", "std_bias", "std_scale")):
            tensor.normal_(0, 0.5, generator=random)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """Return a function from a model type to a folder with `model`, m.gguf and mmproj-m.gguf."""
    made = {}

    def make(model_type):
        if model_type not in made:
            folder = tmp_path_factory.mktemp(model_type)
            convert(tiny_multimodal(folder / "model", model_type), folder / "m.gguf")
            made[model_type] = folder
        return made[model_type]

    return make


@pytest.fixture
def gemma(pair, tmp_path):
    return shutil.copytree(pair("gemma3"), tmp_path / "gemma")


def image_features(folder):
    """Return transformers' vector for each of the image's tokens, as llama.cpp lays them out."""
    model = pretrained(folder, dtype=torch.float32)
    kind, grid = model.config.model_type, SIDE // PATCH
    plain = torch.tensor(PIXELS).permute(2, 0, 1) / 255
    mean, deviation = (torch.tensor(values)[:, None, None] for values in LEVELS.values())
    image = (plain - mean) / deviation
    if kind.startswith("qwen"):
        # (rows of squares, columns of squares, row, column, channel, frame, patch's row, column)
        squares = image.reshape(3, grid // 2, 2, PATCH, grid // 2, 2, PATCH)
        patches = (
            squares.permute(1, 4, 2, 5, 0, 3, 6).unsqueeze(5).expand(-1, -1, -1, -1, -1, 2, -1, -1)
        )
        inputs = patches.reshape(grid**2, -1), torch.tensor([[1, grid, grid]])
    elif kind == "gemma4":
        patches = plain.reshape(3, grid, PATCH, grid, PATCH).permute(1, 3, 2, 4, 0)
        places = torch.cartesian_prod(torch.arange(grid), torch.arange(grid)).flip(1)
        inputs = patches.reshape(1, grid**2, -1), places[None]
    elif kind == "mistral3":
        inputs = image[None], torch.tensor([[SIDE, SIDE]])
    else:
        inputs = (image[None] if kind == "gemma3" else image[None, None],)
    with torch.no_grad():
        found = model.model.get_image_features(*inputs, return_dict=True)
    rows = found.pooler_output[0] if found.pooler_output[0].ndim > 1 else found.pooler_output
    deep = getattr(found, "deepstack_features", None) or []
    rows = torch.cat([rows, *(d[0] if isinstance(d, tuple | list) else d for d in deep)], dim=-1)
    if kind == "mistral3":
        marker = AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids("[IMG_BREAK]")
        breaks = model.get_input_embeddings().weight[marker].detach().expand(grid // 2, 1, -1)
        rows = torch.cat([rows.unflatten(0, (grid // 2, -1)), breaks], 1).flatten(0, 1)[:-1]
    return rows.numpy()


def llama_cpp_features(llama_cpp, path, *options):
    """Return what llama.cpp prints: both ends of the first vector, and statistics of all."""
    image = path.with_name("image.ppm")
    image.write_bytes(f"P6 {SIDE} {SIDE} 255\n".encode() + PIXELS.tobytes())
    files = ["-m", path, "--mmproj", path.with_name(f"mmproj-{path.name}"), "--image", image]
    usual = ["-p", "a", "-n", 1, "-t", 1, "-fa", "off", "--no-warmup", "--chat-template", "chatml"]
    command = [llama_cpp("llama-mtmd-cli"), *files, *usual, "--image-min-tokens", 1, "-v", *options]
    environment = os.environ | {"MTMD_DEBUG_EMBEDDINGS": "1"}
    done = subprocess.run(list(map(str, command)), capture_output=True, env=environment)
    log = (done.stdout + done.stderr).decode(errors="replace")
    assert done.returncode == 0, log[-2000:]
    report = re.findall(r"Token 0 \(first.*?sum=", log, re.DOTALL)[-1]
    return np.array(re.findall(r"-?\d+\.\d{6}(?![\d.])", report), float)


def assert_llama_cpp_agrees(llama_cpp, path, folder, tolerance=0.01):
    found, rows = llama_cpp_features(llama_cpp, path), image_features(folder)
    is_gemma4 = json.loads((folder / "config.json").read_text())["model_type"] == "gemma4"
    if is_gemma4 and is_before_1_0(llama_cpp):  # it normalises after the projection, not before
        rows /= np.sqrt(np.square(rows).mean(1, keepdims=True))
    assert relative_error(found[:32], np.r_[rows[0, :16], rows[0, -16:]]) < tolerance
    assert relative_error(found[32:], [rows.mean(), rows.std(), rows.min(), rows.max()]) < tolerance


def assert_same_model(folder, original):
    model, report = pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    theirs = pretrained(original)
    assert type(model) is type(theirs)
    sections = (getattr(m.config.text_config, "rope_parameters", {}) for m in (model, theirs))
    assert next(sections).get("mrope_section", [11, 11, 10]) == next(sections).get(
        "mrope_section", [11, 11, 10]
    )
    wanted = {n: t for n, t in theirs.state_dict().items() if "vision_tower.head." not in n}
    torch.testing.assert_close(model.state_dict(), wanted, atol=1e-6, rtol=1e-5)
    assert relative_error(outputs(model).numpy(), outputs(theirs).numpy()) < 1e-4
    assert relative_error(image_features(folder), image_features(original)) < 1e-4
    for key in MULTIMODAL[model.config.model_type].tokens:
        assert getattr(model.config, key) == getattr(theirs.config, key)


def test_every_tower_has_a_row():
    assert ROWS.keys() == MULTIMODAL.keys()


@pytest.mark.parametrize("model_type", ROWS)
def test_llama_cpp_sees_what_transformers_sees(pair, llama_cpp, model_type):
    if model_type.startswith("qwen4"):
        skip_before_1_0(llama_cpp)
    folder = pair(model_type)
    assert_llama_cpp_agrees(llama_cpp, folder / "m.gguf", folder / "model")


def test_a_projector_with_biases_which_llama_cpps_converter_refuses(llama_cpp, tmp_path):
    folder = tiny_multimodal(
        tmp_path / "model", "mistral3", outer={"multimodal_projector_bias": True}
    )
    convert(folder, tmp_path / "m.gguf")
    assert_llama_cpp_agrees(llama_cpp, tmp_path / "m.gguf", folder)


@pytest.mark.parametrize("model_type", ROWS)
def test_the_pair_gives_the_whole_model_back(pair, tmp_path, model_type):
    folder = pair(model_type)
    convert(folder / "m.gguf", tmp_path / "back", to="hf")
    assert_same_model(tmp_path / "back", folder / "model")
    name = "preprocessor_config.json"
    stated = (json.loads((f / name).read_text()) for f in (tmp_path / "back", folder / "model"))
    assert next(stated) == next(stated)


@pytest.mark.parametrize(
    "model_type", ["idefics3", "gemma3", "gemma4", "qwen2_5_vl", "qwen3_vl", "mistral3"]
)
def test_llama_cpps_own_tower_is_ours_and_imports(pair, llama_cpp_convert, tmp_path, model_type):
    folder = pair(model_type)
    model = shutil.copytree(folder / "model", tmp_path / "model")
    levels = {"image_mean": [0.0] * 3, "image_std": [1.0] * 3} if model_type == "gemma4" else {}
    edit_json(model / "preprocessor_config.json", image_seq_length=16, **levels)
    if model_type == "gemma3":  # its converter knows only the names of the releases
        tensors = load_file(model / "model.safetensors")
        released = {
            n.replace("vision_tower.", "vision_tower.vision_model."): tensors[n] for n in tensors
        }
        save_file(released, model / "model.safetensors")
    peer = llama_cpp_convert(model, "--mmproj").rename(tmp_path / "mmproj-m.gguf")
    (keys, ours), (their_keys, theirs) = read_gguf(folder / "mmproj-m.gguf"), read_gguf(peer)
    assert ours.keys() - {"v.token_embd.img_break"} == theirs.keys()  # its converter loses that
    for name, tensor in theirs.items():
        np.testing.assert_allclose(ours[name].data, tensor.data, 1e-3, 1e-6, err_msg=name)
    for key in (key for key in their_keys if key.startswith("clip.")):
        assert keys[key] == pytest.approx(their_keys[key], abs=1e-5), key

    shutil.copy(folder / "m.gguf", tmp_path)
    convert(tmp_path / "m.gguf", tmp_path / "back", to="hf")
    assert FILES_KEY not in their_keys
    assert relative_error(image_features(tmp_path / "back"), image_features(model)) < 0.01
    config, original = (pretrained(f).config for f in (tmp_path / "back", model))
    assert all(getattr(config, k) == getattr(original, k) for k in MULTIMODAL[model_type].tokens)


def test_every_route_keeps_the_tower(gemma):
    convert(gemma / "model", gemma / "a.bin")
    convert(gemma / "a.bin", gemma / "b.gguf", max_shard_size="300K")
    (first,) = gemma.glob("b-00001-*.gguf")
    convert(first, gemma / "c.gguf")
    assert (gemma / "mmproj-c.gguf").read_bytes() == (gemma / "mmproj-b.gguf").read_bytes()
    convert(gemma / "c.gguf", gemma / "d.bin")
    convert(gemma / "d.bin", gemma / "back", to="hf")
    assert_same_model(gemma / "back", gemma / "model")
    summary = convert(gemma / "m.gguf", gemma / "m.safetensors")
    assert summary.left_out == ["the tower in mmproj-m.gguf"]


def test_a_folder_of_a_pair_is_one_model(gemma, tmp_path):
    (model := gemma / "model").rename(tmp_path / "model")
    (gemma / "image.ppm").unlink(missing_ok=True)
    (gemma / "mmproj-m.gguf").rename(gemma / "mmproj-model-f16.gguf")
    assert not convert(gemma, tmp_path / "back", to="hf").left_out
    assert_same_model(tmp_path / "back", tmp_path / "model")
    summary = convert(gemma / "m.gguf", model, to="hf")
    assert "name it mmproj-m.gguf" in str(summary.notices)
    assert type(pretrained(model)).__name__ == "Gemma3ForCausalLM"


def test_types(gemma, llama_cpp):
    def types(path):
        return {name: tensor.tensor_type.name for name, tensor in read_gguf(path)[1].items()}

    summary = convert(gemma / "model", gemma / "q.gguf", dtype="q4_k_m")
    assert summary.files == [str(gemma / "q.gguf"), str(gemma / "mmproj-q.gguf")]
    assert summary.size == sum(map(os.path.getsize, summary.files))
    found = types(gemma / "mmproj-q.gguf")
    assert (found["v.blk.0.attn_q.weight"], found["v.patch_embd.weight"]) == ("F16", "F32")
    convert(gemma / "mmproj-m.gguf", gemma / "mmproj-q.gguf", dtype="q8_0", force=True)
    assert types(gemma / "mmproj-q.gguf")["v.blk.0.attn_q.weight"] == "Q8_0"
    assert_llama_cpp_agrees(llama_cpp, gemma / "q.gguf", gemma / "model", 0.05)


def test_both_files_appear_or_neither(gemma):
    before = sorted(os.listdir(gemma))
    tensors = load_file(gemma / "model" / "model.safetensors")
    next(t for name, t in tensors.items() if name.endswith("layers.1.mlp.fc1.weight"))[0, 0] = 1e6
    save_file(tensors, gemma / "model" / "model.safetensors")
    with pytest.raises(FormatError, match="overflows f16"):
        convert(gemma / "model", gemma / "n.gguf", dtype="f16")
    assert sorted(os.listdir(gemma)) == before
    (gemma / "m.gguf").unlink()
    with pytest.raises(FileExistsError, match=r"mmproj-m\.gguf"):
        convert(gemma / "model", gemma / "m.gguf")
    assert not (gemma / "m.gguf").exists()


def llava(folder):
    text, vision = (
        FAMILY_ROWS["llama"][1] | {"model_type": "llama"},
        VIT | {"model_type": "clip_vision_model"},
    )
    settings = {"text_config": text, "vision_config": vision, "image_token_index": 0}
    return save_tiny(folder, "LlavaForConditionalGeneration", settings)


def without_a_tensor(folder):
    tensors = load_file(tiny_multimodal(folder, "gemma3") / "model.safetensors")
    save_file(
        {n: t for n, t in tensors.items() if "soft_emb" not in n}, folder / "model.safetensors"
    )
    return folder


UNFIT = {
    "not for that of llava": llava,
    "'hidden_act': 'relu' as": lambda f: tiny_multimodal(
        f, "gemma3", vision={"hidden_act": "relu"}
    ),
    "1 missing .*soft_emb_norm": without_a_tensor,
}


@pytest.mark.parametrize("message", UNFIT)
def test_a_tower_that_gguf_cannot_hold_needs_partial(tmp_path, message):
    model = UNFIT[message](tmp_path / "model")
    with pytest.raises(FormatError, match=f"{message}.*add --partial"):
        convert(model, tmp_path / "m.gguf")
    assert os.listdir(tmp_path) == ["model"]
    with pytest.warns(UserWarning, match=message):
        summary = convert(model, tmp_path / "m.gguf", partial=True)
    assert summary.files == [str(tmp_path / "m.gguf")] and "vision_tower" in str(summary.left_out)
    convert(tmp_path / "m.gguf", tmp_path / "text", to="hf")
    found, wanted = (outputs(pretrained(f), TOKENS).numpy() for f in (tmp_path / "text", model))
    assert relative_error(found, wanted) < 1e-4


def test_another_models_tower_is_not_joined(pair, gemma):
    shutil.copy(pair("idefics3") / "mmproj-m.gguf", gemma)
    with pytest.raises(FormatError, match=r"not the tower of a gemma3 of width 64.*--partial"):
        convert(gemma / "m.gguf", gemma / "back", to="hf")
    assert convert(gemma / "m.gguf", gemma / "m.bin").left_out == ["the tower in mmproj-m.gguf"]
    with pytest.raises(FormatError, match="holds only a tower"):
        convert(gemma / "mmproj-m.gguf", gemma / "back", to="hf")

    writer = gguf.GGUFWriter(gemma / "mmproj-m.gguf", "clip")
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type("later")
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    with pytest.raises(FormatError, match=r"a tower that is not known \(later\).*--partial"):
        convert(gemma / "m.gguf", gemma / "back", to="hf")


def test_adapters_reach_the_tower(gemma, llama_cpp):
    attached = save_adapter(gemma / "model", gemma / "adapter", target_modules=["q_proj", "fc1"])
    attached.merge_and_unload().save_pretrained(gemma / "wanted")
    tensors = load_file(gemma / "adapter" / "adapter_model.safetensors")
    save_file(
        {n: t for n, t in tensors.items() if ".head." not in n},
        gemma / "adapter" / "adapter_model.safetensors",
    )
    convert(gemma / "model", gemma / "tuned", to="hf", adapters=gemma / "adapter")
    convert(gemma / "m.gguf", gemma / "tuned.gguf", adapters=gemma / "adapter")
    assert_llama_cpp_agrees(llama_cpp, gemma / "tuned.gguf", gemma / "wanted")
    assert relative_error(image_features(gemma / "tuned"), image_features(gemma / "wanted")) < 1e-4

    alone = gemma / "adapter", gemma / "lora.gguf"
    with pytest.raises(FormatError, match=r"also changes the model's vision_tower.*--partial"):
        convert(*alone, config=gemma / "model")
    (gemma / "mmproj-m.gguf").unlink()
    with pytest.raises(FormatError, match=r"vision_tower, which .*m\.gguf lacks.*--partial"):
        convert(gemma / "m.gguf", gemma / "text.gguf", adapters=gemma / "adapter")
    untrained = {n: t * ("vision_tower" not in n or "lora_A" in n) for n, t in tensors.items()}
    save_file(untrained, gemma / "adapter" / "adapter_model.safetensors")
    assert "which are all zero" in str(convert(*alone, config=gemma / "model").left_out)
    assert len(read_gguf(gemma / "lora.gguf")[1]) == 2 * 6


def test_a_package_has_one_tower_and_names_no_other(pair, tmp_path):
    folder = tmp_path / "release"
    summary = package(pair("idefics3") / "model", folder, types=["f16", "bf16"], name="Tiny")
    (tower,) = folder.glob("mmproj-*")
    assert tower.name in (folder / "README.md").read_text()
    assert not any("mmproj-" in notice for notice in summary.notices)
