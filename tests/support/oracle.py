"""Running a model in llama.cpp and in transformers, to compare the two."""

import json
import re
import subprocess

import numpy as np
import pytest

_SINCE_1_0 = {"minicpm5", "k2-horizon", "laguna", "ufakzeka", "tekken-num3", "spark2_5"}
_SINCE_1_0 |= {"lfm3", "muse-glimmer", "qwen4exp"}
_EXACT = ("-fa", "off", "-ctk", "f32", "-ctv", "f32", "-t", 1, "--no-warmup")


def run(program, *arguments, text=""):
    command = [program, *map(str, arguments)]
    for _ in range(3):  # on a busy machine, it can exit before its logging thread has said why
        done = subprocess.run(command, input=text.encode(), capture_output=True)
        if done.returncode != 1 or b"error" in done.stderr:
            break
    unknown = re.search(rb"unknown (?:pre-tokenizer type|model architecture): '(.*)'", done.stderr)
    if unknown and unknown[1].decode() in _SINCE_1_0:
        pytest.skip(f"this llama.cpp is older than 1.0, and lacks {unknown[1].decode()}")
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
    return done.stdout.decode(errors="replace")


def is_before_1_0(llama_cpp):
    stated = subprocess.run([llama_cpp("llama-debug"), "--version"], capture_output=True).stderr
    return not re.search(rb"version: [0-9]+\.", stated)  # those builds give one number


def skip_before_1_0(llama_cpp):
    if is_before_1_0(llama_cpp):
        pytest.skip("this llama.cpp is older than 1.0, and cannot run the file")


def llama_cpp_ids(llama_cpp, path, text):
    options = ("--ids", "--stdin", "--no-escape")
    return json.loads(run(llama_cpp("llama-tokenize"), "-m", path, *options, text=text))


def llama_cpp_output(llama_cpp, path, text, *options):
    """Return the text's ids, and the last token's logits or, with --embedding, its vector."""
    folder = path.with_name(f"{path.stem}-output")
    saving = ("--save-logits", "--logits-output-dir", folder)
    run(llama_cpp("llama-debug"), "-m", path, "-p", text, *saving, *_EXACT, *options)
    stem = f"llamacpp-{path.stem}{'-embeddings' * ('--embedding' in options)}"
    ids = np.fromfile(folder / f"{stem}-tokens.bin", np.int32).tolist()
    return ids, np.fromfile(folder / f"{stem}.bin", np.float32)


def transformers_output(folder, ids):
    """Return each token's logits or, for BERT, its last hidden state. No weight may go unused."""
    import torch
    from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

    is_bert = AutoConfig.from_pretrained(folder).model_type == "bert"
    model, report = (AutoModel if is_bert else AutoModelForCausalLM).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not [name for name in report["missing_keys"] if "pooler" not in name]
    assert not report["unexpected_keys"]
    with torch.no_grad():
        return model(torch.tensor([ids]))[0][0].numpy()


def relative_error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)
