"""The keys in which GGUF holds a tokenizer."""

PREFIX = "tokenizer.ggml."
TEMPLATE = "tokenizer.chat_template"  # the default one; another's key ends with `.NAME`
TEMPLATE_NAMES = "tokenizer.chat_templates"
MODEL_NAME = "general.name"
ID_KEYS = {
    "bos": "bos_token_id",
    "eos": "eos_token_id",
    "eot": "eot_token_id",
    "eom": "eom_token_id",
    "unk": "unknown_token_id",
    "pad": "padding_token_id",
    "sep": "seperator_token_id",  # GGUF's spelling
    "mask": "mask_token_id",
}
ALL_STOPS = "eos_token_ids"  # Ollama's key, which llama.cpp does not read
CHARSMAP, COLLAPSES_SPACES = "precompiled_charsmap", "remove_extra_whitespaces"
# llama.cpp does not apply the next seven either. They bring back the model's own tokenizer.
MATCHING = "added_tokens."  # with a rule such as "lstrip": the ids of the tokens that have it
NFC, NFKC = "normalizer.nfc", "normalizer.nfkc"
PREPEND_SCHEME = "metaspace.prepend_scheme"
WHOLE_WORDS = "ignore_merges"
TYPES_PAIRS = "pair_token_types"
SPACING = "unigram.spacing"  # JSON
LOWERCASE = "normalizer.lowercase"
STRIP_ACCENTS = "normalizer.strip_accents"

# If the model's name says that it is a Phi-3, llama.cpp drops the spaces after each added token
# but these three, and fails unless the vocabulary has them and `</s>`.
PHI3_UNSTRIPPED = {"<unk>", "<s>", "<|endoftext|>"}
CLEAN_SPACES = "clean_spaces"  # whether detokenising drops the space before punctuation
OPTIONS = "llama_convert.tokenizer_config"  # JSON, of the options that GGUF has no key for


def is_phi3(model_name: object) -> bool:
    return any(word in str(model_name).lower() for word in ("phi-3", "phi3"))


def padding_text(number: int) -> str:
    """Name a row of the embedding that the tokenizer has no token for."""
    return f"[PAD{number}]"
