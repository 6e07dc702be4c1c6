"""Seeded random embedders and rerankers, and what llama-server makes of them."""

import json
import re
import socket
import string
import subprocess
import time
import urllib.request
from operator import itemgetter

from support.tiny_models import PROSE, SHAPE, save_tiny

_SHAPE = {key: value for key, value in SHAPE.items() if "key" not in key} | {
    "max_position_embeddings": 66,
    "pad_token_id": 1,
    "eos_token_id": 2,
}
# The stem of transformers' classes, and their settings. Every window is shorter than a text.
ENCODER_ROWS = {
    "bert": ("Bert", _SHAPE),
    "roberta": ("Roberta", _SHAPE | {"type_vocab_size": 1}),
    "xlm-roberta": ("XLMRoberta", _SHAPE | {"type_vocab_size": 1}),
    "nomic_bert": ("NomicBert", _SHAPE),
    "modernbert": (
        "ModernBert",
        _SHAPE
        | {"num_hidden_layers": 4, "local_attention": 8, "global_attn_every_n_layers": 2}
        | {"cls_token_id": 0, "sep_token_id": 2, "local_rope_theta": 300.0},
    ),
    "gemma3_text": (
        "Gemma3Text",
        _SHAPE
        | {"num_key_value_heads": 2, "head_dim": 32, "query_pre_attn_scalar": 32}
        | {"use_bidirectional_attention": True, "sliding_window": 8}
        | {"layer_types": ["sliding_attention", "full_attention"]},
    ),
    "qwen3": ("Qwen3", _SHAPE | {"num_key_value_heads": 2, "head_dim": 32}),
}
PAIR_TEMPLATE = (
    "{% for role in ['system', 'query', 'document'] %}<s>{{ role }}: "
    "{{ messages | selectattr('role', 'eq', role) | map(attribute='content') | first }}</s>"
    "{% endfor %}<s>the answer is "
)
_SPECIAL = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
_WORDS = sorted({*re.findall("[a-z]{2,}", PROSE), "yes", "no"})


def _tokenizer(model_type, **options):
    """WordPiece, Unigram or byte-level BPE, framed as the family's published models have it."""
    import transformers
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

    letters, special = string.ascii_lowercase + ".,?", list(_SPECIAL.values())
    if model_type in ("bert", "nomic_bert"):
        texts = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]", *_WORDS, *letters]
        texts += [f"##{letter}" for letter in letters]
        return transformers.BertTokenizer(vocab={text: n for n, text in enumerate(texts)})
    if model_type == "xlm-roberta":
        pieces = [*special, *(f"▁{word}" for word in _WORDS), "▁", *letters, "T", "N", "<mask>"]
        return transformers.XLMRobertaTokenizer(vocab=[(piece, -1.0) for piece in pieces])
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=320, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([PROSE, *["yes", "no"] * 9], trainer)
    single, pair = {
        "roberta": ("<s> $A </s>", "<s> $A </s> </s> $B </s>"),
        "qwen3": ("$A </s>", "$A </s> $B </s>"),
    }.get(model_type, ("<s> $A </s>", "<s> $A </s> $B </s>"))
    tokenizer.post_processor = processors.TemplateProcessing(
        single, pair, [("<s>", 0), ("</s>", 2)]
    )
    named = _SPECIAL | ({"sep_token": "</s>"} if model_type == "roberta" else {})
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **named, **options)


def tiny_encoder(folder, model_type, head="Model", *, template=None, **settings):
    stem, row = ENCODER_ROWS[model_type]
    save_tiny(folder, stem + head, row | settings)
    tokenizer = _tokenizer(model_type)
    tokenizer.model_max_length, tokenizer.chat_template = 64, template
    tokenizer.save_pretrained(folder)
    return folder


def tiny_embedder(folder, model_type, pooling="mean", dense=(), **settings):
    """`dense` has the widths of linear layers after the pooling. sentence-transformers saves it."""
    import torch
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    stages = [modules.Transformer(str(tiny_encoder(folder, model_type, **settings)))]
    stages.append(modules.Pooling(64, pooling, include_prompt=model_type != "roberta"))
    with torch.random.fork_rng():
        torch.manual_seed(0)
        for inputs, outputs in zip((64, *dense), dense, strict=False):
            stages.append(modules.Dense(inputs, outputs, False, torch.nn.Identity()))
    model = SentenceTransformer(
        modules=[*stages, modules.Normalize()], prompts={"query": "the island? "}, device="cpu"
    )
    model.save(str(folder), create_model_card=False)
    return folder


def tiny_cross_encoder(folder, model_type, **settings):
    return tiny_encoder(
        folder, model_type, "ForSequenceClassification", **{"num_labels": 1} | settings
    )


def server_scores(program, path, query, documents):
    reply = _served(program, path, "--reranking", "rerank", query=query, documents=documents)
    return [each["relevance_score"] for each in sorted(reply["results"], key=itemgetter("index"))]


def server_vectors(program, path, texts):
    """llama-embedding may exit before it has printed all of a vector, so the server is asked."""
    reply = _served(program, path, "--embeddings", "v1/embeddings", input=texts)
    return [each["embedding"] for each in sorted(reply["data"], key=itemgetter("index"))]


def _served(program, path, mode, route, **body):
    """Start llama-server on a free port of this machine, and return its reply to one request."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    options = (mode, "--host", "127.0.0.1", "--port", port, "-t", 1, "-fa", "off")
    command = [program, "-m", path, *map(str, options), "--no-warmup", "-c", "2048"]
    request = urllib.request.Request(f"http://127.0.0.1:{port}/{route}", json.dumps(body).encode())
    opener, log = urllib.request.build_opener(urllib.request.ProxyHandler({})), f"{path}.log"
    with (
        open(log, "w+") as errors,
        subprocess.Popen(command, stdout=errors, stderr=errors) as server,
    ):
        try:
            deadline = time.monotonic() + 60
            while server.poll() is None and time.monotonic() < deadline:
                try:
                    with opener.open(request) as reply:
                        return json.load(reply)
                except OSError as error:
                    if getattr(error, "code", 503) != 503:  # which means that it is still loading
                        raise
                    time.sleep(0.02)
        finally:
            server.kill()
        errors.seek(0)
        raise AssertionError(errors.read()[-2000:])
