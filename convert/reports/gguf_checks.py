"""Checking a GGUF file from any tool: whether llama.cpp will load it, and run it as intended."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...format.dtypes import Array, DType
from ...format.errors import A_FEW, FETCH_AGAIN, FormatError, counted, listed, quoted, some_tensors
from ...format.gguf import ALIGNMENT_KEY, DEFAULT_ALIGNMENT, Header, Placed, all_parts, read_header
from ...format.inputs import InputFile
from ...format.parallel import batched, run_jobs
from ...format.specs import round_up
from ...models.binding import match, misfit
from ...models.gguf_metadata import ARCHITECTURE_KEY, gguf_family, spec_from_gguf
from ...models.naming import gguf_naming
from ...models.roles import Role, Slot
from ...models.tokenizers import gguf_keys
from ...models.tokenizers.chat_template import ChatTemplate
from ...models.tokenizers.from_gguf import gguf_chat_templates, gguf_named_tokens
from ...models.tokenizers.pre_tokenizers import usual_name
from ...models.tokenizers.vocabulary import CONTROL, TEXT_ENDS, TURN_ENDS
from ...models.values import UnsupportedModelError
from ...native import BLOCK_TYPES
from ..arrays.reader import Reader

FAULT, WARNING = "fault", "warning"
_FROM_THE_ORIGINAL = "convert the original model again, with `llama-convert FOLDER NEW.gguf`"

_MAX_NAME_BYTES, _MAX_RANK = 63, 4  # llama.cpp's limits
# llama.cpp refuses a key of another type. Some counts may also be lists, with one for each layer.
_KEY_TYPES = {
    r"{arch}\.(block_count|context_length|embedding_length|expert_count|nextn_predict_layers)"
    r"|tokenizer\.ggml\.(bos|eos|eot|eom|unknown|padding)_token_id": ("u32",),
    r"{arch}\.(feed_forward_length|attention\.head_count(_kv)?)": ("u32", "u32[]", "i32[]"),
    r"{arch}\.(rope\.freq_base|attention\.layer_norm_(rms_)?epsilon)": ("f32",),
    r"general\.architecture|tokenizer\.(chat_template|ggml\.(model|pre))": ("string",),
    r"tokenizer\.ggml\.(tokens|merges)": ("string[]",),
    r"tokenizer\.ggml\.scores": ("f32[]", "i32[]"),
    r"tokenizer\.ggml\.token_type": ("i32[]",),
    r"tokenizer\.ggml\.add_(bos|eos)_token": ("bool",),
}

_PIECE_BYTES = 1 << 20  # read and tested at once, so that it stays in the CPU's cache
_F16 = "u2", 0x7C00
# For each type, the numbers in a block that may be NaN or infinite, as (offset, integer, mask).
# One is so if it has all the bits of its mask. Types that are not here start with an f16 scale.
_EXPONENTS = {
    **{name: [(at, *_F16) for at in entry.f16_offsets] for name, entry in BLOCK_TYPES.items()},
    "bf16": [(0, "u2", 0x7F80)],
    "f32": [(0, "u4", 0x7F80_0000)],
    "f64": [(0, "u8", 0x7FF << 52)],
    "f8_e4m3fn": [(0, "u1", 0x7F)],
    "q8_K": [(0, "u4", 0x7F80_0000)],
    "tq1_0": [(52, *_F16)],
    "tq2_0": [(64, *_F16)],
    "iq1_m": [(52, "u4", 0x7000_C000)],  # its f16 is spread over the top nibbles of four words
    "mxfp4": [(0, "u1", 0xFF)],
    "nvfp4": [(at, "u1", 0x7F) for at in range(4)],
    **{name: [] for name in ("i8", "i16", "i32", "i64")},
}
_CLAMP = re.compile(r".*\.(in|out)put_(min|max)")  # a limit that is infinite is no limit

_BLOCK = re.compile(r"blk\.([0-9]{1,6})\.(.*)")
_EXPERT_STACK = re.compile(r"blk\.[0-9]+\.ffn_(gate|up|down|gate_up)_exps\.weight")
_ONE_EXPERT = re.compile(r"blk\.[0-9]+\.ffn_(gate|up|down)\.[0-9]+\.weight")
_EMBEDDING, _HEAD = "token_embd.weight", "output.weight"
_PADDED_EMBEDDINGS = ("eagle3", "inkling2")  # architectures that may have more rows than tokens

_BPE = ("gpt2", "hybriddna", "whitespace")
_TOKENIZERS = (*_BPE, "llama", "bert", "t5", "rwkv", "plamo2", "plamo3", "gemma4")
_NO_TOKENIZER = ("no_vocab", "none", "test")
# llama.cpp 1.0 has these too, though we do not have their patterns.
_OTHER_PRE_TOKENIZERS = (
    *("kimi-k2", "flint", "deepseek-llm", "youtu", "gemma4", "granite-embed-multi-311m", "mmbert"),
    *("sarvam-moe", "whitespace", "chameleon", "domyn-small", "superbpe", "afmoe", "soprano"),
    "zonos3",
)
# llama.cpp stops at a token with one of these texts, whatever ids the file states.
_STOPS_BY_NAME = (
    *(*TURN_ENDS, *TEXT_ENDS, "<|eot|>", "<|return|>", "<|call|>", "<|flush|>", "<|calls|>"),
    *("</s>", "<EOT>", "[EOT]", "[EOS]", "<end_of_utterance>", "<eos>", "<|tool_response>"),
    *("<\uff5cend▁of▁sentence\uff5c>", "[e~[", "<|ifm|im_end|>"),
)
_SYSTEM, _QUESTION, _ANSWER, _NEXT = "Be brief", "Name a tree", "The larch", "And another"
_LIKE_A_TOKEN = re.compile(r"<[^<>\s]{1,40}>|\[/?[A-Z_]{2,40}\]")
_SPEAKS = re.compile(r"\btts_\w+\(")
# A model for one task, such as translating, may refuse any other chat.
_REFUSES_SOME = re.compile(r"\{%-?\s*if\b[^{}]*%\}\s*\{\{-?\s*raise_exception")


class Finding(NamedTuple):
    check: str
    severity: str  # FAULT or WARNING
    problem: str
    remedy: str


@dataclass
class Verdict:
    path: str
    kind: str = "model"  # or "adapter", "mmproj", "imatrix", "vocabulary", …
    architecture: str | None = None
    parts: int = 0
    tensors: int = 0
    size: int = 0  # bytes of all the parts
    findings: list[Finding] = field(default_factory=list)
    checked: list[str] = field(default_factory=list)
    unchecked: dict[str, str] = field(default_factory=dict)  # a check, or part of one: why

    @property
    def faults(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == FAULT]


def check_gguf(path: str | Path) -> Verdict:
    """Check a file, or all the parts of a split one. Only trouble with the disk raises."""
    try:
        parts = all_parts(read_header(InputFile.at(Path(path))))
    except FormatError as error:
        message = str(error).removeprefix(f"{Path(path).absolute()}: ")
        problem, _, remedy = message.rpartition("; ")
        finding = Finding("structure", FAULT, problem or remedy, remedy if problem else FETCH_AGAIN)
        unchecked = {"the rest": "the file cannot be read"}
        return Verdict(str(path), findings=[finding], checked=["structure"], unchecked=unchecked)
    return check_parts(parts, str(path))


def check_parts(parts: Sequence[Header], path: str, *, values: bool = True) -> Verdict:
    """Without `values`, nothing but the headers is needed."""
    return _Checker(parts, path).run(values=values)


class _CannotCheckError(Exception):
    """Says why a check does not apply to this file."""


class _Checker:
    def __init__(self, parts: Sequence[Header], path: str) -> None:
        self._parts, self._metadata = parts, parts[0].metadata
        self._placed = {tensor.name: (part, tensor) for part in parts for tensor in part.tensors}
        self._shapes = {name: tensor.shape for name, (_, tensor) in self._placed.items()}
        self._architecture = str(self._metadata.get(ARCHITECTURE_KEY, ""))
        self._check, self._mistyped = "", False
        size = sum(part.file.size for part in parts)
        self._verdict = Verdict(
            path, self._kind(), self._architecture or None, len(parts), len(self._shapes), size
        )

    def run(self, *, values: bool) -> Verdict:
        verdict = self._verdict
        tokenizer = {"vocabulary": self._vocabulary, "pre-tokenizer": self._pre_tokenizer}
        tokenizer["template"] = self._templates
        by_kind: dict[str, dict[str, Callable[[], None]]] = {
            "model": {"counts": self._counts, "tensors": self._tensors, **tokenizer},
            "vocabulary": tokenizer,
            "adapter": {"tensors": self._adapter},
            "mmproj": {"counts": self._towers},
        }
        checks = {"structure": self._structure} | ({"values": self._values} if values else {})
        for self._check, check in (checks | by_kind.get(verdict.kind, {})).items():
            try:
                if self._mistyped and self._check not in checks:
                    raise _CannotCheckError("a key has the wrong type")
                check()
                verdict.checked.append(self._check)
            except _CannotCheckError as reason:
                verdict.unchecked[self._check] = str(reason)
        if verdict.kind not in ("model", "vocabulary"):
            verdict.unchecked["tensors' names and shapes"] = {
                "adapter": "they depend on the model that it is for",
                "mmproj": "they depend on the kind of tower",
            }.get(verdict.kind, "it is not a language model")
        return verdict

    def _kind(self) -> str:
        stated = self._metadata.get("general.type")
        if stated in ("adapter", "imatrix") or self._architecture == "clip":
            return str(stated) if stated in ("adapter", "imatrix") else "mmproj"
        has_tokenizer = f"{gguf_keys.PREFIX}model" in self._metadata
        if has_tokenizer and not self._shapes:
            return "vocabulary"
        is_model = has_tokenizer or _EMBEDDING in self._shapes or gguf_family(self._metadata)
        return "model" if is_model else "other"

    def _own(self, key: str, default: Any = None) -> Any:
        return self._metadata.get(f"{self._architecture}.{key}", default)

    def _tokenizer(self, key: str, default: Any = None) -> Any:
        return self._metadata.get(gguf_keys.PREFIX + key, default)

    def _report(self, problem: str, remedy: str = _FROM_THE_ORIGINAL, level: str = FAULT) -> None:
        self._verdict.findings.append(Finding(self._check, level, problem, remedy))

    def _command(self, edits: dict[str, Any] | None = None, flags: str = "") -> str:
        """Return our command that copies the file, with these keys set."""
        texts = {k: v if isinstance(v, str) else json.dumps(v) for k, v in (edits or {}).items()}
        words = ["llama-convert", quoted(self._verdict.path), "NEW.gguf"]
        words += (f"--set {quoted(f'{key}={text}')}" for key, text in texts.items())
        return f"`{' '.join([*words, flags]).rstrip()}`"

    # The container.

    def _structure(self) -> None:
        for part in self._parts:
            if part.unread:
                size, start = counted(sum(map(len, part.unread)), "byte"), part.unread[0].start
                problem = f"{size} of {part.file.path.name} are in no tensor, from byte {start}"
                self._report(problem, f"{self._command()} leaves them out", WARNING)
        if self._verdict.kind == "other":  # programs for images and sound have other rules
            return
        rewrite = f"{self._command()} writes it afresh"
        for problem in dict.fromkeys(filter(None, map(_refused_layout, self._parts))):
            self._report(f"{problem}, which llama.cpp refuses", rewrite)
        if self._parts[0].big_endian:
            self._report("it is big-endian, so few machines can load it", rewrite, WARNING)
        if long := [name for name in self._shapes if len(name.encode()) > _MAX_NAME_BYTES]:
            self._report(f"{some_tensors(long)}: the name is over {_MAX_NAME_BYTES} bytes")
        if deep := [name for name, shape in self._shapes.items() if len(shape) > _MAX_RANK]:
            self._report(f"{some_tensors(deep)}: llama.cpp takes at most {_MAX_RANK} axes")
        if not self._architecture and self._verdict.kind != "imatrix":
            self._report(f"it has no {ARCHITECTURE_KEY}")
        for pattern, kinds in _KEY_TYPES.items():
            keys = re.compile(pattern.replace("{arch}", re.escape(self._architecture)))
            for key, kind in self._parts[0].types.items():
                if kind not in kinds and keys.fullmatch(key):
                    self._report(f"{key} is a {kind!s:.40}, and llama.cpp needs a {kinds[0]}")
                    self._mistyped = True

    def _values(self) -> None:
        bad: Counter[str] = Counter()
        zeros: Counter[str] = Counter()

        def collect(results: list[tuple[str, int, int]]) -> None:
            for name, not_finite, zero_bytes in results:
                bad[name] += 0 if _CLAMP.fullmatch(name) else not_finite
                zeros[name] += zero_bytes

        pieces = (piece for stored in self._placed.values() for piece in _pieces(*stored))
        run_jobs(_test_pieces, batched(pieces, lambda piece: piece.size), collect)
        for part in self._parts:
            part.file.check_unchanged()
        if bad := +bad:
            names = [f"'{name}' ({count:,})" for name, count in bad.items()]
            self._report(
                f"values or scales are NaN or infinite in {listed(names, A_FEW)}",
                f"{FETCH_AGAIN}; if its values overflowed f16, use --dtype bf16",
            )
        # Embeddings are padded with zeros, and adapters start as zeros.
        blank = [name for name in +zeros if name.startswith("blk.") and name.endswith(".weight")]
        if matrices := [name for name in blank if len(self._shapes[name]) > 1]:
            # Pruning or adding a layer can leave a matrix of zeros, but never a norm too.
            norms = [name for name in +zeros if name.endswith("norm.weight")]
            self._report(
                f"{sum(map(zeros.__getitem__, matrices + norms)):,} bytes are only zeros, in "
                f"{some_tensors(matrices + norms)}, as in a download that did not finish",
                f"unless the model was pruned, {FETCH_AGAIN}",
                FAULT if norms else WARNING,
            )

    # A language model's settings and tensors.

    def _counts(self) -> None:
        for key in ("block_count", "embedding_length", "context_length"):
            if self._own(key) is None and self._architecture:
                key = f"{self._architecture}.{key}"
                self._report(f"it has no {key}", f"{self._command({key: 'N'})} adds it")
        if self._own("block_count") is not None:
            self._count_blocks()
        self._count_experts()

    def _blocks(self) -> dict[int, list[str]]:
        blocks = defaultdict(list)
        for found in filter(None, map(_BLOCK.fullmatch, self._shapes)):
            blocks[int(found[1])].append(found[2])
        return blocks

    def _is_only_mtp(self) -> bool:
        """llama.cpp's converter can write the MTP blocks as a file of their own."""
        first_mtp = self._own("block_count", 0) - self._own("nextn_predict_layers", 0)
        has_mtp = any("nextn." in name for name in self._shapes)
        return has_mtp and all(number >= first_mtp for number in self._blocks())

    def _count_blocks(self) -> None:
        blocks, stated = self._blocks(), self._own("block_count")
        if not blocks and not gguf_family(self._metadata):
            self._verdict.unchecked["the count of blocks"] = "no tensor's name starts with 'blk.'"
            return
        stated_mtp = self._own("nextn_predict_layers", 0)
        widths = self._own("feed_forward_length")  # a list of them may leave a layer empty
        empty = {n for n, w in enumerate(widths) if not w} if isinstance(widths, list) else set()
        first = max(stated - stated_mtp, 0) if self._is_only_mtp() else 0
        count = max([*blocks, *empty], default=-1) + 1
        if holes := [str(n) for n in range(first, count) if n not in blocks and n not in empty]:
            self._report(f"these blocks have no tensors: {listed(holes)}")
            return
        heads = [n for n, names in blocks.items() if any(m.startswith("nextn.") for m in names)]
        mtp = count - min(heads) if heads else stated_mtp * self._is_only_mtp()
        if (count, mtp) == (stated, stated_mtp):
            return
        key, mtp_key = (
            f"{self._architecture}.{k}" for k in ("block_count", "nextn_predict_layers")
        )
        edits = {key: count} if count != stated else {}
        edits |= {mtp_key: mtp} if mtp != stated_mtp else {}
        for name, value in self._metadata.items():
            is_by_layer = isinstance(value, list) and len(value) == stated > count
            if is_by_layer and name.startswith(f"{self._architecture}."):
                edits[name] = value[:count]
        problem = f"{key} is {stated}, but it has the tensors of {counted(count, 'block')}"
        if mtp or stated_mtp:
            problem = (
                f"{key} is {stated} and {mtp_key} is {stated_mtp}, but it has the tensors of "
                f"{counted(count, 'block')}, of which {mtp} are MTP layers"
            )
        remedy = f"{self._command(edits)} corrects the count"
        if count - mtp < stated - stated_mtp and count != stated:  # the model's own may be lost
            remedy = f"{_FROM_THE_ORIGINAL}; or, if layers were pruned on purpose, {remedy}"
        self._report(problem, remedy)

    def _count_experts(self) -> None:
        stated, used = self._own("expert_count", 0), self._own("expert_used_count", 0)
        key = f"{self._architecture}.expert_count"
        stacks = {n: s[0] for n, s in self._shapes.items() if _EXPERT_STACK.fullmatch(n) and s}
        if apart := list(filter(_ONE_EXPERT.fullmatch, self._shapes)):
            self._report(
                f"each expert is a tensor of its own, such as '{apart[0]}', which llama.cpp no "
                "longer loads",
                f"{self._command()} stacks them",
            )
        elif wrong := [name for name, count in stacks.items() if count != stated]:
            found = stacks[wrong[0]]
            is_uniform = set(stacks.values()) == {found}
            self._report(
                f"{key} is {stated}, but '{wrong[0]}' holds {counted(found, 'expert')}",
                f"{self._command({key: found})} corrects it" if is_uniform else _FROM_THE_ORIGINAL,
            )
        elif stacks and type(used) is int and not 0 < used <= stated:
            key = f"{self._architecture}.expert_used_count"
            self._report(
                f"{key} is {used}, which is not from 1 to its {counted(stated, 'expert')}",
                f"{self._command({key: 'N'})} sets it to the model's number",
            )

    def _tensors(self) -> None:
        if not gguf_family(self._metadata):
            raise _CannotCheckError(f"the architecture '{self._architecture:.80}' is unknown here")
        if any(fault.check == "counts" for fault in self._verdict.faults):
            raise _CannotCheckError("the counts are wrong")
        if self._is_only_mtp():
            raise _CannotCheckError("it holds only MTP layers, for another file's model")
        try:
            spec = spec_from_gguf(self._metadata, self._shapes, self._read_vector)
        except UnsupportedModelError as error:
            raise _CannotCheckError(str(error)) from None
        except FormatError as error:
            sizes = "feed_forward_length", "attention.head_count", "attention.head_count_kv"
            if any(isinstance(self._own(key), list) for key in sizes):
                raise _CannotCheckError("its layers differ in size") from None
            remedy = f"{self._command({'KEY': 'VALUE'})} sets a key"
            self._report(str(error).removesuffix("; mend it"), remedy)
            return
        found = match(spec, gguf_naming(spec.family), self._shapes)
        found.missing.pop(Slot(Role.TOKEN_TYPES), None)  # DistilBERT has none
        if found.missing or found.misshapen:
            self._report(misfit(found, spec, self._shapes))
        elif found.extra:  # llama.cpp has optional tensors that we lack, such as a classifier's
            self._verdict.unchecked[some_tensors(found.extra)] = (
                f"not part of a plain {spec.family}"
            )
        if spec.family.gguf.head == "required" and _HEAD not in self._shapes:
            self._report(f"it has no '{_HEAD}', which llama.cpp needs for a {spec.family}")

    def _read_vector(self, name: str) -> list[float]:
        part, tensor = self._placed[name]
        if not tensor.dtype.is_float:
            raise FormatError(f"tensor '{name}' is {tensor.dtype}, not floating point")
        start = part.data_start + tensor.offset
        values = np.fromfile(
            part.file.path, tensor.dtype.array_dtype, tensor.shape[0], offset=start
        )
        return list(map(float, values.byteswap() if part.big_endian else values))

    # Files that go with a model.

    def _adapter(self) -> None:
        if (kind := self._metadata.get("adapter.type")) != "lora":
            self._report(f"adapter.type is {kind!r:.40}, and llama.cpp knows only 'lora'")
        halves = (name for name in self._shapes if name.endswith((".lora_a", ".lora_b")))
        unpaired, unequal = [], []
        for name in dict.fromkeys(name.rpartition(".")[0] for name in halves):
            a, b = (self._shapes.get(f"{name}.lora_{half}", ()) for half in "ab")
            if len(a) < 2 or len(b) < 2:
                unpaired.append(name)
            elif a[-1 if name == _EMBEDDING else -2] != b[-1]:
                unequal.append(name)
        if unpaired:
            self._report(f"{some_tensors(unpaired)}: the matrix lora_a or lora_b is missing")
        if unequal:
            self._report(f"{some_tensors(unequal)}: lora_a and lora_b differ in rank")

    def _towers(self) -> None:
        for sense, prefix in (("vision", "v"), ("audio", "a")):
            stated = self._own(f"{sense}.block_count")
            pattern = re.compile(rf"{prefix}\.blk\.([0-9]{{1,6}})\.")
            blocks = {int(found[1]) for found in map(pattern.match, self._shapes) if found}
            # Some towers have other names for their blocks, and some leave their last ones unused.
            if blocks and type(stated) is int and sum(n < stated for n in blocks) < stated:
                self._report(
                    f"clip.{sense}.block_count is {stated}, but it has the tensors of "
                    f"{counted(len(blocks), 'block')}"
                )

    # The tokenizer.

    def _tokens(self) -> list[str]:
        if not (tokens := self._tokenizer("tokens")):
            raise _CannotCheckError("it has no vocabulary")
        return list(tokens)

    def _vocabulary(self) -> None:
        kind = self._tokenizer("model")
        if kind in _NO_TOKENIZER:
            raise _CannotCheckError("it says that it has none")
        if kind is None or not self._tokenizer("tokens"):
            self._report("it has no tokenizer")
            return
        if kind not in _TOKENIZERS:
            self._report(f"llama.cpp has no tokenizer of the kind '{kind:.40}'")
        tokens = self._tokens()
        for name in (_EMBEDDING, _HEAD) if gguf_family(self._metadata) else (_EMBEDDING,):
            rows = (self._shapes.get(name) or [len(tokens)])[0]
            may_be_padded = self._architecture in _PADDED_EMBEDDINGS
            if rows < len(tokens) or (rows > len(tokens) and not may_be_padded):
                self._report(f"it has {len(tokens):,} tokens, but '{name}' has {rows:,} rows")
                break
        for key in ("scores", "token_type"):
            if (count := len(self._tokenizer(key, tokens))) < len(tokens):
                key = gguf_keys.PREFIX + key
                self._report(f"it has {len(tokens):,} tokens, but {key} has {count:,} entries")
        if len(set(tokens)) < len(tokens) and (
            repeated := [repr(text) for text, n in Counter(tokens).items() if n > 1 and text]
        ):
            self._report(f"llama.cpp aborts on tokens that appear twice: {listed(repeated, A_FEW)}")
        needs_merges = kind in (*_BPE, "gemma4") and self._tokenizer("pre") != "kimi-k2"
        if needs_merges and self._tokenizer("merges") is None:
            self._report("its BPE tokenizer has no merges")
        for role, key in gguf_keys.ID_KEYS.items():
            if type(number := self._tokenizer(key)) is int and number >= len(tokens):
                key = gguf_keys.PREFIX + key
                self._report(
                    f"{key} is {number}, but it has only {len(tokens):,} tokens",
                    f"{self._command({key: 'ID'})} corrects it",
                    FAULT if role in ("bos", "eos", "eot") else WARNING,
                )

    def _pre_tokenizer(self) -> None:
        self._tokens()
        if self._tokenizer("model") not in _BPE:  # the others split text by rules of their own
            return
        name, key = self._tokenizer("pre"), f"{gguf_keys.PREFIX}pre"
        remedy = f"{_FROM_THE_ORIGINAL}; or name the right one with {self._command({key: 'NAME'})}"
        if not name or name == "default":
            problem = "it names no pre-tokenizer, so llama.cpp may split text unlike the model"
            self._report(problem, remedy, WARNING if name else FAULT)
        elif not usual_name(name) and name not in _OTHER_PRE_TOKENIZERS:
            self._report(f"its pre-tokenizer '{name:.80}' is unknown to llama.cpp 1.0", remedy)

    def _templates(self) -> None:
        tokens, sources = self._tokens(), gguf_chat_templates(self._metadata)
        if not sources:
            raise _CannotCheckError("it has no chat template")
        replace = f"{self._command(flags='--chat-template FILE.jinja')} replaces it"
        for name, source in sources.items():
            if re.fullmatch(r"[\w.-]{1,40}", source):
                raise _CannotCheckError(f"it names '{source}', a template built into llama.cpp")
            if _SPEAKS.search(source):
                raise _CannotCheckError("it calls llama.cpp's own functions for speech")
            try:
                template = ChatTemplate(source, name)
                is_chat = self._own("attention.causal", True) and not self._own("pooling_type")
                if name == "default" and is_chat:
                    ending = _after_the_answer(template, gguf_named_tokens(self._metadata))
                    self._check_ending(ending, tokens, replace)
            except FormatError as error:
                cause = str(error).removeprefix(f"{name}: cannot use its chat template ")
                if cause.startswith("(TemplateError") and _REFUSES_SOME.search(source):
                    raise _CannotCheckError(f"it refuses a plain chat {cause}") from None
                self._report(f"its {name:.80} chat template fails {cause}", replace)

    def _check_ending(self, ending: str, tokens: list[str], replace: str) -> None:
        stated = (self._tokenizer(gguf_keys.ID_KEYS[role]) for role in ("eos", "eot", "eom"))
        stops = [tokens[n] for n in stated if n is not None and n < len(tokens)]
        stops += (text for text in _STOPS_BY_NAME if text in ending and text in tokens)
        if self._tokenizer("pre") == "flint":
            stops.append("<|user|>")
        if any(stop and stop in ending for stop in stops):
            return
        kinds = zip(tokens, self._tokenizer("token_type", ()), strict=False)
        written = [text for text, kind in kinds if kind == CONTROL and text and text in ending]
        written += _LIKE_A_TOKEN.findall(ending)
        if not written:  # such a model may still have learnt to write its end of text
            self._report("its chat template writes no stop token after a turn", replace, WARNING)
            return
        end = min(written, key=ending.index)
        problem, remedy = "is not in its vocabulary", replace
        if end in tokens:
            edit = {f"{gguf_keys.PREFIX}eos_token_id": tokens.index(end)}
            problem, remedy = "is not a stop token", f"{self._command(edit)} makes it one"
        self._report(
            f"its chat template ends a turn with '{end}', which {problem}, so answers run on",
            remedy,
        )


def _refused_layout(part: Header) -> str | None:
    alignment, end = part.metadata.get(ALIGNMENT_KEY, DEFAULT_ALIGNMENT), 0
    if part.version == 1:
        return "it is of GGUF's first version"
    if alignment & (alignment - 1) or part.types.get(ALIGNMENT_KEY, "u32") != "u32":
        return f"its {ALIGNMENT_KEY} is not a power of two in a u32"
    for tensor in part.tensors:
        if tensor.offset != end:
            return f"tensor '{tensor.name}' does not follow the one that is listed before it"
        end += round_up(tensor.size, alignment)
    return None


class _Piece(NamedTuple):
    part: Header
    tensor: Placed
    start: int  # bytes into the tensor
    size: int


def _pieces(part: Header, tensor: Placed) -> Iterator[_Piece]:
    step = _PIECE_BYTES - _PIECE_BYTES % tensor.dtype.block_bytes
    for start in range(0, tensor.size, step):
        yield _Piece(part, tensor, start, min(step, tensor.size - start))


def _test_pieces(pieces: list[_Piece]) -> list[tuple[str, int, int]]:
    """Return for each piece its tensor, how many numbers are not finite, and its size if zero."""
    buffer, results = np.empty(_PIECE_BYTES, np.uint8), []
    with Reader() as reader:
        for part, tensor, start, size in pieces:
            data = buffer[:size]
            reader.read(part.file.region(part.data_start + tensor.offset, tensor.size), start, data)
            is_sample = not start or size > _PIECE_BYTES // 2  # unlike a tensor's last few bytes
            is_zero = is_sample and not (data[0] or data[:64].any() or data.any())
            bad = _not_finite(data, tensor.dtype, ">" if part.big_endian else "<")
            results.append((tensor.name, bad, size * is_zero))
    return results


def _not_finite(data: Array, dtype: DType, order: str) -> int:
    """Count the values, or the scales, that are NaN or infinite. This overwrites `data`."""
    count, blocks = 0, data.size // dtype.block_bytes
    for offset, integer, mask in _EXPONENTS.get(dtype.name, [(0, *_F16)]):
        numbers: Array = np.ndarray(blocks, order + integer, data, offset, (dtype.block_bytes,))
        exponents = np.bitwise_and(numbers, mask, out=numbers if dtype.is_plain else None)
        if exponents.max() == mask:
            count += int(np.count_nonzero(exponents == mask))
    return count


def _after_the_answer(template: ChatTemplate, named_tokens: dict[str, str]) -> str:
    """Render a chat, and return what comes between the model's answer and the next question.

    Some templates write a turn's end only when it is the last, so that text is added.
    """
    turns = [("user", _QUESTION), ("assistant", _ANSWER), ("user", _NEXT)]
    variables: dict[str, Any] = {"bos_token": "", "eos_token": "", **named_tokens}
    failures = []

    def render(chat: list[dict[str, Any]], *, prompts: bool) -> str:
        return template.render(chat, add_generation_prompt=prompts, **variables)

    # Templates of models that take images want a list of parts. A few want a system message,
    # the model's reasoning, or a list of tools.
    for is_full, in_parts in product((False, True), repeat=2):
        chat: list[dict[str, Any]] = [
            {"role": role, "content": [{"type": "text", "text": text}] if in_parts else text}
            for role, text in [("system", _SYSTEM)] * is_full + turns
        ]
        if is_full:
            chat[-2]["reasoning_content"] = "Any will do"
            variables |= {"tools": [], "functions": "[]", "datetime": ""}
        try:
            text = render(chat, prompts=True)
        except FormatError as error:
            failures.append(error)
            continue
        if _NEXT in text and _ANSWER in text:
            ending = text.rpartition(_ANSWER)[2].partition(_NEXT)[0]
            with suppress(FormatError):
                ending += render(chat[:-1], prompts=False).partition(_ANSWER)[2]
            return ending
    raise failures[0] if failures else FormatError("to write the messages that it is given")
