"""One tiny Llama, in each layout and with each kind of tokenizer that GGUF export takes."""

import base64
import functools
import io
import json

import gguf
import numpy as np
import sentencepiece
from safetensors.numpy import save_file
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, trainers

from support.gguf_bytes import ggml_bytes, plain, written
from support.tiny_models import PROSE

TOKENS = 384
WIDTH, INNER, HEADS, KV_HEADS, LAYERS = 64, 96, 4, 2, 2
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": WIDTH,
    "intermediate_size": INNER,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-6,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
PARAMS = {"dim": WIDTH, "n_layers": LAYERS, "n_heads": HEADS, "n_kv_heads": KV_HEADS}
LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEKKEN_PATTERN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
AWKWARD_TEXT = "It's 1234567 o'clock,  WE'LL go\n\n\tto the naïve CaféBar/\n 東京 🙂 at 3.14159!"
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
# Meta's name: Hugging Face's, GGUF's
MODULES = {
    "attention_norm": ("input_layernorm", "attn_norm"),
    "attention.wq": ("self_attn.q_proj", "attn_q"),
    "attention.wk": ("self_attn.k_proj", "attn_k"),
    "attention.wv": ("self_attn.v_proj", "attn_v"),
    "attention.wo": ("self_attn.o_proj", "attn_output"),
    "ffn_norm": ("post_attention_layernorm", "ffn_norm"),
    "feed_forward.w1": ("mlp.gate_proj", "ffn_gate"),
    "feed_forward.w3": ("mlp.up_proj", "ffn_up"),
    "feed_forward.w2": ("mlp.down_proj", "ffn_down"),
}
NAMES = {
    "tok_embeddings": ("model.embed_tokens", "token_embd"),
    **{
        f"layers.{n}.{meta}": (f"model.layers.{n}.{hf}", f"blk.{n}.{ours}")
        for n in range(LAYERS)
        for meta, (hf, ours) in MODULES.items()
    },
    "norm": ("model.norm", "output_norm"),
    "output": ("lm_head", "output"),
}


def meta_weights(tokens=TOKENS, head_width=WIDTH // HEADS, biases=False):
    queries, keys = HEADS * head_width, KV_HEADS * head_width
    shapes = {"wq": (queries, WIDTH), "wk": (keys, WIDTH), "wv": (keys, WIDTH)}
    shapes |= {"wo": (WIDTH, queries), "w1": (INNER, WIDTH), "w3": (INNER, WIDTH)}
    shapes |= {"w2": (WIDTH, INNER), "tok_embeddings": (tokens, WIDTH), "output": (tokens, WIDTH)}
    random, weights = np.random.default_rng(0), {}
    for name in NAMES:
        shape = shapes.get(name.split(".")[-1], (WIDTH,))
        weights[f"{name}.weight"] = 0.2 * random.standard_normal(shape, "f4") + (len(shape) == 1)
        if biases and len(shape) == 2 and name.startswith("layers"):
            weights[f"{name}.bias"] = 0.2 * random.standard_normal(shape[0], "f4")
    return weights


def renamed(weights, column):
    parts = (name.rpartition(".") for name in weights)
    return {f"{NAMES[stem][column]}.{kind}": weights[f"{stem}.{kind}"] for stem, _, kind in parts}


def gguf_weights(weights):
    return renamed(weights, 1)


def hugging_face_weights(weights):
    weights = renamed(weights, 0)
    for name, array in weights.items():
        if heads := {"q_proj": HEADS, "k_proj": KV_HEADS}.get(name.split(".")[-2]):
            pairs = array.reshape(heads, -1, 2, *array.shape[1:])
            weights[name] = np.concatenate([pairs[:, :, 0], pairs[:, :, 1]], 1).reshape(array.shape)
    return weights


@functools.cache
def sentencepiece_model(**options):
    model = io.BytesIO()
    like_llama = {
        "model_type": "bpe",
        "vocab_size": TOKENS - 4,
        "byte_fallback": True,
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
        "hard_vocab_limit": False,
    }
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([PROSE]), model_writer=model, minloglevel=2, **like_llama | options
    )
    return model.getvalue()


def byte_level_tokenizer(name):
    """Train the kind of tokenizer that llama.cpp has this name for."""
    patterns = {
        "llama-bpe": LLAMA3_PATTERN,
        "dbrx": LLAMA3_PATTERN,
        "qwen2": LLAMA3_PATTERN.replace("{1,3}", ""),
        "tekken": TEKKEN_PATTERN,
    }
    steps = [pre_tokenizers.Split(Regex(patterns[name]), "isolated")] if name in patterns else []
    steps += [pre_tokenizers.Digits(individual_digits=True)] * (name == "smollm")
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=name not in patterns))
    tokenizer = Tokenizer(models.BPE(ignore_merges=name in ("llama-bpe", "tekken")))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    trainer = trainers.BpeTrainer(
        vocab_size=TOKENS - 4,
        special_tokens=["<unk>", "<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([PROSE, *[AWKWARD_TEXT] * 3], trainer)
    return tokenizer


def tiktoken_ranks():
    words = [b"th", b"he", b"the", b" t", b" the", b"12", b"123", b"\n\n", b"\xc3\xa9", b"to"]
    return {text: rank for rank, text in enumerate([*(bytes([n]) for n in range(256)), *words])}


def ranks_file(ranks):
    return b"".join(b"%s %d\n" % (base64.b64encode(text), rank) for text, rank in ranks.items())


def write_files(folder, files):
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        written(
            folder / name, content if isinstance(content, bytes) else json.dumps(content).encode()
        )
    return folder


def hugging_face_folder(folder, weights=None, files=None, **config):
    """`weights` has Hugging Face's names. The tokenizer is SentencePiece unless `files` differ."""
    files = {"tokenizer.model": sentencepiece_model()} if files is None else files
    write_files(folder, {"config.json": CONFIG | {"vocab_size": TOKENS} | config} | files)
    save_file(weights or hugging_face_weights(meta_weights()), folder / "model.safetensors")
    return folder


def meta_folder(folder, weights, tokenizer, **params):
    import torch

    params = PARAMS | {"norm_eps": 1e-6, "vocab_size": -1} | params
    write_files(folder, {"params.json": params, "tokenizer.model": tokenizer})
    state = {name: torch.from_numpy(array) for name, array in weights.items()}
    torch.save(state | {"rope.freqs": torch.ones(8)}, folder / "consolidated.00.pth")
    return folder


def legacy_file(path, kind="ggjt", version=3):
    pieces = sentencepiece.SentencePieceProcessor(model_proto=sentencepiece_model())
    texts = [" ⁇ ".encode(), b"", b"", *(bytes([n]) for n in range(256))]
    texts += [pieces.id_to_piece(n).replace("▁", " ").encode() for n in range(259, len(pieces))]
    vocabulary = [(text, pieces.get_score(n)) for n, text in enumerate(texts)]
    vocabulary += [(b"", 0.0)] * (TOKENS - len(texts))
    tensors = [plain(*item) for item in meta_weights().items()]
    return written(path, ggml_bytes(kind, version, tensors, vocabulary, n_layer=LAYERS))


def read_gguf(path):
    """Return the values of the keys, and the tensors, as the gguf package reads them."""
    reader = gguf.GGUFReader(path)
    fields = {key: field.contents() for key, field in reader.fields.items()}
    return fields, {tensor.name: tensor for tensor in reader.tensors}


def values(tensor):
    return gguf.quants.dequantize(tensor.data, tensor.tensor_type)
