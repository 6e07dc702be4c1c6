"""Seeded random transformers models, saved as a Hugging Face folder with a tokenizer."""

import copy
from pathlib import Path

VOCABULARY = 320
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "initializer_range": 0.1,  # large enough that a wrong weight shows in the logits
    "pad_token_id": None,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
PROSE = (
    "The ferry left the harbour before dawn, and the town behind it was still asleep. "
    "Nobody on board knew whether the weather would hold until they reached the island, "
    "but the captain had made the crossing many times and thought that there was nothing to fear."
)


def tiny_tokenizer():
    """A byte-level BPE of exactly VOCABULARY tokens."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
    from transformers import PreTrainedTokenizerFast

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([PROSE], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>")


def save_tiny(folder, architecture, settings, *, seed=0, dtype=None, **save_options):
    """Save a model of the named transformers class, and give its folder."""
    import torch
    import transformers

    model_class = getattr(transformers, architecture)
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        # transformers writes into the RoPE settings that it is given.
        model = model_class(model_class.config_class(**copy.deepcopy(settings)))
        for parameter in model.parameters():
            if parameter.ndim == 1:  # norms and biases start out all alike
                parameter.data += 0.05 * torch.randn_like(parameter)
    if dtype is not None:
        model.to(dtype)
    model.save_pretrained(folder, **save_options)
    tiny_tokenizer().save_pretrained(folder)
    return Path(folder)


def tiny_llama(folder, *, seed=0, dtype=None, **settings):
    return save_tiny(folder, "LlamaForCausalLM", SHAPE | settings, seed=seed, dtype=dtype)


def tiny_mixtral(folder, *, fused=False, **settings):
    """8 experts, top 2; saved with a tensor for each expert unless `fused`."""
    settings = SHAPE | {"num_local_experts": 8, "num_experts_per_tok": 2} | settings
    return save_tiny(folder, "MixtralForCausalLM", settings, save_original_format=not fused)


_GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 8}
_MIXTURE = {"num_experts_per_tok": 2}
_QWEN_MIXTURE = _MIXTURE | {"num_experts": 4, "moe_intermediate_size": 96}
_GRANITE = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.15,
    "logits_scaling": 2.0,
}
_NO_KEY_HEADS = {key: value for key, value in SHAPE.items() if key != "num_key_value_heads"}
# model_type: transformers' class, and settings that llama.cpp can run and that use every switch.
FAMILY_ROWS = {
    "llama": ("LlamaForCausalLM", SHAPE),
    "mistral": ("MistralForCausalLM", SHAPE | {"head_dim": 32, "sliding_window": None}),
    "mixtral": ("MixtralForCausalLM", SHAPE | _MIXTURE | {"num_local_experts": 4}),
    "qwen2": ("Qwen2ForCausalLM", SHAPE | {"tie_word_embeddings": True}),
    "qwen3": ("Qwen3ForCausalLM", SHAPE | {"head_dim": 32}),
    "qwen2_moe": (
        "Qwen2MoeForCausalLM",
        SHAPE | _QWEN_MIXTURE | {"shared_expert_intermediate_size": 160},
    ),
    "qwen3_moe": ("Qwen3MoeForCausalLM", SHAPE | _QWEN_MIXTURE | {"norm_topk_prob": True}),
    "gemma2": (
        "Gemma2ForCausalLM",
        SHAPE | _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    ),
    "gemma3_text": ("Gemma3ForCausalLM", SHAPE | _GEMMA | {"num_hidden_layers": 6}),
    "phi3": ("Phi3ForCausalLM", SHAPE | {"original_max_position_embeddings": 256}),
    "olmo2": ("Olmo2ForCausalLM", SHAPE),
    "smollm3": ("SmolLM3ForCausalLM", SHAPE | {"num_hidden_layers": 4}),
    "granite": ("GraniteForCausalLM", SHAPE | _GRANITE),
    "granitemoe": ("GraniteMoeForCausalLM", SHAPE | _GRANITE | _MIXTURE | {"num_local_experts": 4}),
    "lfm2": (
        "Lfm2ForCausalLM",
        SHAPE | {"num_hidden_layers": 3, "full_attn_idxs": [1], "block_multiple_of": 32},
    ),
    "gpt2": (
        "GPT2LMHeadModel",
        {key: value for key, value in _NO_KEY_HEADS.items() if key != "intermediate_size"},
    ),
    "bert": ("BertModel", _NO_KEY_HEADS),
}
DECODERS = [model_type for model_type in FAMILY_ROWS if model_type != "bert"]


def tiny_family(folder, model_type, *, fused=False, dtype=None, seed=0, **settings):
    """Save a model of any family. Experts have transformers 5's own names if `fused`.

    Gemma 2 applies its attention cap only with `attn_implementation="eager"`.
    """
    architecture, row = FAMILY_ROWS[model_type]
    options = {"seed": seed, "dtype": dtype, "save_original_format": not fused}
    return save_tiny(folder, architecture, row | settings, **options)
