"""The keys in which GGUF holds a tokenizer."""

PREFIX = "tokenizer.ggml."
TEMPLATE = "tokenizer.chat_template"  # the default one; another's key ends with `.NAME`
TEMPLATE_NAMES = "tokenizer.chat_templates"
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
NFC = "normalizer.nfc"
LOWERCASE = "normalizer.lowercase"
STRIP_ACCENTS = "normalizer.strip_accents"
PREPEND_SCHEME = "metaspace.prepend_scheme"

# If the model's name contains one of these, llama.cpp drops the spaces after each added token
# but three, and fails unless the vocabulary has those three and `</s>`.
MODEL_NAME = "general.name"
PHI3_NAMES = ("phi-3", "phi3")
PHI3_UNSTRIPPED = {"<unk>", "<s>", "<|endoftext|>"}
# llama.cpp stops at these, among others, whatever the keys say.
TURN_ENDS = ("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>")
TEXT_ENDS = ("<|endoftext|>", "<|end_of_text|>")


def padding_text(number: int) -> str:
    """Name a row of the embedding that the tokenizer has no token for."""
    return f"[PAD{number}]"
