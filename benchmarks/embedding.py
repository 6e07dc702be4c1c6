"""MiniLM in q8_0 beside ONNX Runtime in int8, both from texts to normalised vectors."""

import functools
import re
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from huggingface_hub import hf_hub_download
from onnxruntime.quantization import QuantType, quantize_dynamic
from onnxruntime.transformers.optimizer import optimize_model
from tokenizers import Tokenizer

from llama_convert.convert import convert
from llama_convert.runtime import Encoder

from .harness import WORK, Result, interleave, timed
from .llama_cpp import THREADS, hub_folder

NAME, EXPORTED = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
PROSE = Path(__file__).parent.parent / "tests" / "support" / "prose.py"
SENTENCES = 32
PEER_BATCHES = (32, 8, 4, 2)  # smaller batches of similar lengths need less padding
LEAST_COSINE = 0.9  # between our vectors and the peer's; less means that they differ in their work
ROUNDS, CALLS = 15, 4


def sentences():
    prose = PROSE.read_text(encoding="utf-8").replace("\\\n", "").split('"""')[3]
    return re.split(r"(?<=\.)\s+", prose)[:SENTENCES]


def peer_model():
    """Fuse attention, norms and GELU with ONNX Runtime's own tool, then quantise to int8."""
    path = WORK / "minilm-int8.onnx"
    if not path.exists():
        fused = optimize_model(hf_hub_download(EXPORTED, "onnx/model.onnx"), "bert", opt_level=0)
        fused.model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
        options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
        quantize_dynamic(fused.model, path, weight_type=QuantType.QInt8, extra_options=options)
    return path


class OnnxEncoder:
    def __init__(self, folder):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = THREADS
        # Its threads spin within a run. After one, they would take a core from the next contender.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self._session = onnxruntime.InferenceSession(peer_model(), options)
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._tokenizer.no_padding()

    def embed(self, texts, batch):
        tokens = [encoding.ids for encoding in self._tokenizer.encode_batch_fast(texts)]
        order = np.argsort(list(map(len, tokens)))
        groups = np.split(order, len(order) // batch)
        sums = np.vstack([self._summed([tokens[n] for n in group]) for group in groups])
        return (sums / np.linalg.norm(sums, axis=1, keepdims=True))[order.argsort()]

    def _summed(self, tokens):
        ids, mask, types = np.zeros((3, len(tokens), len(tokens[-1])), np.int64)
        for row, text in enumerate(tokens):
            ids[row, : len(text)], mask[row, : len(text)] = text, 1
        binding = self._session.io_binding()
        for name, array in ("input_ids", ids), ("attention_mask", mask), ("token_type_ids", types):
            binding.bind_cpu_input(name, array)
        binding.bind_output("last_hidden_state")
        self._session.run_with_iobinding(binding)
        return (mask[:, np.newaxis].astype(np.float32) @ binding.get_outputs()[0].numpy())[:, 0]


def run():
    folder, path, texts = hub_folder(NAME), WORK / "minilm-q8_0.bin", sentences()
    WORK.mkdir(parents=True, exist_ok=True)
    convert(folder, path, dtype="q8_0", layout="native")
    peer = OnnxEncoder(folder)
    calls = {batch: functools.partial(peer.embed, texts, batch) for batch in PEER_BATCHES}
    calls["ours"] = functools.partial(Encoder(path, threads=THREADS).embed, texts)
    vectors = np.array([call() for call in calls.values()])
    if (vectors * vectors[-1]).sum(-1).min() < LEAST_COSINE:
        raise RuntimeError("ONNX Runtime and the runtime give different vectors")

    times = interleave({name: timed(call, CALLS) for name, call in calls.items()}, ROUNDS)
    ours = times.pop("ours")
    batch = min(times, key=times.get)
    yield Result(
        f"Embed {len(texts)} sentences, MiniLM q8_0",
        f"ONNX Runtime, fused, int8, sorted into batches of {batch}",
        len(texts) / ours,
        len(texts) / times[batch],
        "sentences/s",
        at_least=1.2,
        chart="Embed sentences",
        headline=True,
    )
