"""SentencePiece vocabularies: from a model file, or as legacy ggml files hold them."""

from collections.abc import Mapping
from typing import Any

from ...format.lazy import needs_extra
from .vocabulary import (
    BYTE,
    BYTE_TOKENS,
    CONTROL,
    NORMAL,
    OTHER_CONVERTER,
    SPACE,
    UNKNOWN,
    Algorithm,
    Token,
    UnsupportedTokenizerError,
    Vocabulary,
)

# LLaMA's first tokens, whose text ggml files do not keep.
_LEGACY_FIRST = [
    Token("<unk>", UNKNOWN),
    Token("<s>", CONTROL),
    Token("</s>", CONTROL),
    *(Token(text, BYTE) for text in BYTE_TOKENS),
]
_FAIRSEQ_FIRST = [*(Token(text, CONTROL) for text in ("<s>", "<pad>", "</s>")), _LEGACY_FIRST[0]]


def from_model_file(content: bytes) -> Vocabulary:
    model = _parsed(content)
    trainer, normalizer = model.trainer_spec, model.normalizer_spec
    # A file without a trainer's record is a bare list of pieces, with no algorithm to object to.
    is_bpe = trainer.model_type == trainer.BPE or not trainer.ListFields()
    is_unigram = not is_bpe and trainer.model_type == trainer.UNIGRAM
    if not (is_bpe or is_unigram) or trainer.treat_whitespace_as_suffix:
        is_suffix = trainer.treat_whitespace_as_suffix
        described = "space-as-suffix" if is_suffix else trainer.ModelType.Name(trainer.model_type)
        raise UnsupportedTokenizerError(
            f"its SentencePiece file is a {described.lower()} model, which llama.cpp lacks; "
            "export to another format"
        )
    tokens = {
        n: Token(piece.piece, piece.type, piece.score) for n, piece in enumerate(model.pieces)
    }
    if not tokens or not all(isinstance(token.text, str) for token in tokens.values()):
        raise ValueError("it has no pieces, or one that is not UTF-8")
    ids = {role: getattr(trainer, f"{role}_id") for role in ("unk", "bos", "eos", "pad")}
    vocabulary = Vocabulary(
        Algorithm.UNIGRAM if is_unigram else Algorithm.SENTENCEPIECE,
        tokens,
        special={role: number for role, number in ids.items() if number in tokens},
        adds_space=normalizer.add_dummy_prefix,
    )
    if is_unigram:
        if trainer.byte_fallback:
            raise UnsupportedTokenizerError(
                "its SentencePiece file is a unigram model with byte fallback, which llama.cpp "
                "lacks; export to another format"
            )
        vocabulary.charsmap = normalizer.precompiled_charsmap
        vocabulary.collapses_spaces = normalizer.remove_extra_whitespaces
    elif normalizer.precompiled_charsmap or normalizer.remove_extra_whitespaces:
        vocabulary.differences.append(
            "tokenizer.model normalises characters or runs of spaces, which llama.cpp does not; "
            "normalise prompts yourself"
        )
    return vocabulary


def from_fairseq_file(content: bytes) -> Vocabulary:
    """XLM-R numbers its special tokens as fairseq does, which moves the pieces up by one."""
    vocabulary = from_model_file(content)
    if vocabulary.algorithm is not Algorithm.UNIGRAM:
        raise UnsupportedTokenizerError(
            f"sentencepiece.bpe.model is not a Unigram model, as XLM-R's is; {OTHER_CONVERTER}"
        )
    pieces = [*vocabulary.tokens.values()][len(_FAIRSEQ_FIRST) - 1 :]
    vocabulary.tokens = dict(enumerate([*_FAIRSEQ_FIRST, *pieces, Token("<mask>", CONTROL)]))
    vocabulary.special = {"bos": 0, "pad": 1, "eos": 2, "unk": 3}
    return vocabulary


def _parsed(content: bytes) -> Any:
    with needs_extra("text"):
        from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
        from sentencepiece import sentencepiece_model_pb2
    try:
        return sentencepiece_model_pb2.ModelProto.FromString(content)  # type: ignore[attr-defined]
    except DecodeError as error:
        raise ValueError(error) from None


def from_legacy_metadata(metadata: Mapping[str, Any]) -> Vocabulary:
    if "ggml.scores" not in metadata:
        raise UnsupportedTokenizerError(
            "unversioned ggml files lack the scores that tokenising needs; "
            "put the model's tokenizer.model beside the file"
        )
    texts, scores = metadata["ggml.tokens"], metadata["ggml.scores"]
    bytes_in_order = bytes(range(len(BYTE_TOKENS)))
    found = "".join(texts[len(_LEGACY_FIRST) - len(BYTE_TOKENS) : len(_LEGACY_FIRST)])
    if found.encode("utf-8", "surrogateescape") != bytes_in_order:
        raise UnsupportedTokenizerError(
            f"its vocabulary does not start as LLaMA's does; {OTHER_CONVERTER}"
        )
    tokens = {
        number: Token(text.replace(" ", SPACE), NORMAL, float(score))
        for number, (text, score) in enumerate(zip(texts, scores, strict=True))
        if text
    }
    return Vocabulary(
        Algorithm.SENTENCEPIECE,
        tokens | dict(enumerate(_LEGACY_FIRST)),
        special={"unk": 0, "bos": 1, "eos": 2},
    )
