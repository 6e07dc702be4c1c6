"""MiniLM as an embedder and as a reranker: speed beside ONNX Runtime, and closeness at 4 bits.

Both sides of a timing start from texts. Those are news stories, and calibration reads Wikipedia.
"""

import functools
import re
import subprocess

import numpy as np
import onnx
import onnxruntime
from huggingface_hub import hf_hub_download
from onnxruntime.quantization import QuantType, quantize_dynamic
from onnxruntime.transformers.optimizer import optimize_model
from safetensors.numpy import load_file
from sentence_transformers import CrossEncoder, SentenceTransformer
from tokenizers import Tokenizer

from llama_convert.convert import convert
from llama_convert.runtime import Encoder, Reranker

from . import llama_cpp, prose
from .closeness import PEER, WINDOW, encyclopedia_file, imatrix_command
from .harness import WORK, Result, interleave, timed
from .llama_cpp import THREADS, hub_folder

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
EXPORTED = "Xenova/all-MiniLM-L6-v2"  # the embedder in ONNX
QUERY = "what did the government say about the fires"
TIMED, JUDGED = 32, 256  # texts
PASSAGE_SENTENCES = 3
PEER_BATCHES = (32, 8, 4, 2, 1)  # smaller batches of similar lengths need less padding
MIXES = ("q4_0", "q4_k_m")
ROUNDS = 15


def passages(count, length=1):
    """Return runs of `length` sentences."""
    parts = re.split(r"(?<=\.)\s+", prose.news(1 << 20))
    return [" ".join(parts[at : at + length]) for at in range(0, count * length, length)]


def reranker_graph():
    """The reranker has the embedder's layers, so its weights go into that one's graph."""
    model = onnx.load(hf_hub_download(EXPORTED, "onnx/model.onnx"))
    old, new = (load_file(hub_folder(name) / "model.safetensors") for name in (EMBEDDER, RERANKER))
    names = {weight.tobytes(): (name, False) for name, weight in old.items()}
    names |= {weight.T.tobytes(): (name, True) for name, weight in old.items() if weight.ndim == 2}
    for tensor in model.graph.initializer:
        name, is_transposed = names.get(onnx.numpy_helper.to_array(tensor).tobytes(), ("", False))
        if name:
            weight = new[f"bert.{name}"]
            tensor.raw_data = (weight.T if is_transposed else weight).tobytes()
    return model


def peer_model(name, per_channel):
    """Fuse attention, norms and GELU with ONNX Runtime's own tool, then quantise to int8."""
    path = WORK / f"{name.partition('/')[2]}-int8{'-per-channel' * per_channel}.onnx"
    if not path.exists():
        floats = (
            hf_hub_download(EXPORTED, "onnx/model.onnx") if name == EMBEDDER else reranker_graph()
        )
        fused = optimize_model(floats, "bert", opt_level=0)
        fused.model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
        options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
        quantize_dynamic(
            fused.model,
            path,
            weight_type=QuantType.QInt8,
            per_channel=per_channel,
            extra_options=options,
        )
    return path


class OnnxModel:
    def __init__(self, name, per_channel):
        options, folder = onnxruntime.SessionOptions(), hub_folder(name)
        options.intra_op_num_threads = THREADS
        # Its threads spin within a run. After one, they would take a core from the next contender.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self._session = onnxruntime.InferenceSession(peer_model(name, per_channel), options)
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(256)
        self._weights = load_file(folder / "model.safetensors")

    def embed(self, texts, batch):
        sums = self._pooled(texts, batch, lambda rows, mask: (mask[:, np.newaxis] @ rows)[:, 0])
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    def score(self, documents, batch):
        first = self._pooled([(QUERY, text) for text in documents], batch, lambda r, _: r[:, 0])
        return self._linear("classifier", np.tanh(self._linear("bert.pooler.dense", first)))[:, 0]

    def _linear(self, name, x):
        """Without BLAS, whose threads would go on spinning."""
        weight, bias = (self._weights[f"{name}.{part}"] for part in ("weight", "bias"))
        return np.einsum("ti,oi->to", x, weight) + bias

    def _pooled(self, texts, batch, pool):
        encodings = self._tokenizer.encode_batch_fast(texts)
        order = np.argsort(list(map(len, encodings)))
        groups = np.split(order, len(order) // batch)
        pooled = [pool(*self._run([encodings[n] for n in group])) for group in groups]
        return np.vstack(pooled)[order.argsort()]

    def _run(self, encodings):
        ids, mask, types = np.zeros((3, len(encodings), len(encodings[-1])), np.int64)
        for row, text in enumerate(encodings):
            span = row, slice(len(text))
            ids[span], mask[span], types[span] = text.ids, 1, text.type_ids
        binding = self._session.io_binding()
        for name, array in ("input_ids", ids), ("attention_mask", mask), ("token_type_ids", types):
            binding.bind_cpu_input(name, array)
        binding.bind_output("last_hidden_state")
        self._session.run_with_iobinding(binding)
        return binding.get_outputs()[0].numpy(), mask.astype(np.float32)


def cosine_distance(found, wanted):
    """Return the mean of 1 - cosine, for vectors of length 1."""
    return float(np.square(found - wanted).sum(1).mean() / 2)


def score_error(found, wanted):
    return float(np.abs(found - wanted).mean())


def beside_onnx(work, ours, theirs, texts, wanted, error, unit):
    """`theirs` has a function for each way to quantise. It takes its best for each row."""
    calls = {
        (per_channel, batch): functools.partial(call, texts[:TIMED], batch)
        for per_channel, call in theirs.items()
        for batch in PEER_BATCHES
    }
    calls["ours"] = functools.partial(ours, texts[:TIMED])
    times = interleave({name: timed(call) for name, call in calls.items()}, ROUNDS)
    own = times.pop("ours")
    best = min(times, key=times.get)
    yield Result(
        f"{work}, MiniLM q8_0",
        f"ONNX Runtime, fused, int8, sorted into batches of {best[1]}",
        TIMED / own,
        TIMED / times[best],
        "texts/s",
        at_least=1.2,
        headline=True,
    )
    yield Result(
        f"{work}, MiniLM q8_0: distance from the original",
        "ONNX Runtime, int8, one text at a time",
        error(ours(texts), wanted),
        min(error(call(texts, 1), wanted) for call in theirs.values()),
        unit,
        at_most=1,
        headline=True,
    )


def in_q8_0(name):
    path = WORK / f"{name.partition('/')[2]}-q8_0.bin"
    convert(hub_folder(name), path, dtype="q8_0", layout="native")
    return path


def at_four_bits(texts, wanted):
    floats, imatrix, ours, theirs = (
        WORK / f"MiniLM-{label}.gguf" for label in ("f32", "imatrix", "ours", "theirs")
    )
    call = functools.partial(subprocess.run, check=True, capture_output=True)
    call(llama_cpp.convert_command(hub_folder(EMBEDDER), floats, "f32"))
    # As it stands, llama-imatrix aborts on a tokenizer that ends each text with a token.
    unframed = ("--override-kv", "tokenizer.ggml.add_eos_token=bool:false", "-b", str(WINDOW))
    call([*imatrix_command(floats, encyclopedia_file(), imatrix), *unframed])
    peers = {"llama-quantize": (), PEER: ("--imatrix", imatrix)}
    for mix in MIXES:
        convert(floats, ours, dtype=mix, calibrate=encyclopedia_file(), force=True)
        for peer, options in peers.items():
            call(llama_cpp.quantize_command(floats, theirs, mix.upper(), *options))
            if ours.stat().st_size > theirs.stat().st_size * 1.005:
                raise RuntimeError(f"{ours} is larger than {theirs}")
            pair = (cosine_distance(Encoder(path).embed(texts), wanted) for path in (ours, theirs))
            work = f"MiniLM, calibrated {mix.upper()}: distance from the original"
            yield Result(work, peer, *pair, "1 - cosine", at_most=0.7, headline=bool(options))


def run():
    WORK.mkdir(parents=True, exist_ok=True)
    texts = passages(JUDGED)
    vectors = SentenceTransformer(str(hub_folder(EMBEDDER))).encode(texts)
    ours = Encoder(in_q8_0(EMBEDDER), threads=THREADS).embed
    theirs = {flag: OnnxModel(EMBEDDER, flag).embed for flag in (False, True)}
    work = f"Embed {TIMED} sentences"
    yield from beside_onnx(work, ours, theirs, texts, vectors, cosine_distance, "1 - cosine")

    documents = passages(JUDGED, PASSAGE_SENTENCES)
    scores = CrossEncoder(str(hub_folder(RERANKER))).predict([(QUERY, each) for each in documents])
    ours = functools.partial(Reranker(in_q8_0(RERANKER), threads=THREADS).score, QUERY)
    theirs = {flag: OnnxModel(RERANKER, flag).score for flag in (False, True)}
    work = f"Rerank {TIMED} passages"
    yield from beside_onnx(work, ours, theirs, documents, scores, score_error, "mean error")

    if llama_cpp.is_available("MiniLM at 4 bits"):
        yield from at_four_bits(texts, vectors)
