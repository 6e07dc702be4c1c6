"""Seeded random transformers models, saved as a Hugging Face folder with a tokenizer."""

import copy
import json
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
        for name, buffer in model.state_dict(keep_vars=True).items():
            if name.endswith(("_bias", "layer_scalar")):  # a router's or an expert's, and Gemma 4's
                buffer.data += 0.1 * torch.randn_like(buffer)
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
_FULL, _SLIDING = "full_attention", "sliding_attention"
_DELTA = SHAPE | {
    "num_hidden_layers": 4,
    "head_dim": 32,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
}
_SHARING_MIXTURE = _QWEN_MIXTURE | {"shared_expert_intermediate_size": 160}
_GEMMA4 = SHAPE | {
    "num_hidden_layers": 4,
    "layer_types": [_SLIDING, _FULL] * 2,
    "sliding_window": 8,
    "head_dim": 16,
    "global_head_dim": 32,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "vocab_size_per_layer_input": VOCABULARY,
    "hidden_size_per_layer_input": 32,
    "final_logit_softcapping": 3.0,
}
GEMMA4_MIXTURE = {
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 32,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
}
_LATENT = SHAPE | {
    "num_key_value_heads": 4,
    "q_lora_rank": 96,
    "kv_lora_rank": 64,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 32,
    "v_head_dim": 24,
}
_GROUPED = _MIXTURE | {
    "n_routed_experts": 8,
    "moe_intermediate_size": 32,
    "n_shared_experts": 2,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 1.5,
}
_TEMPERED = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 16.0,
    "original_max_position_embeddings": 16,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.3,
}
_ALPHA = {"rope_type": "dynamic", "rope_theta": 1e4, "alpha": 1000.0, "factor": 1.0}
_GRANITE_HYBRID = (
    SHAPE
    | _GRANITE
    | _MIXTURE
    | {
        "num_hidden_layers": 3,
        "layer_types": ["linear_attention", _FULL, "linear_attention"],
        "num_local_experts": 4,
        "shared_intermediate_size": 96,
        "mamba_n_heads": 4,
        "mamba_d_state": 16,
        "mamba_chunk_size": 16,
    }
)
_NEMOTRON = (
    SHAPE
    | _GROUPED
    | {
        "num_hidden_layers": 4,
        "hybrid_override_pattern": "M*EM",
        "head_dim": 32,
        "n_shared_experts": 1,
        "moe_shared_expert_intermediate_size": 96,
        "mamba_num_heads": 4,
        "mamba_head_dim": 24,
        "n_groups": 2,
        "ssm_state_size": 16,
        "chunk_size": 16,
    }
)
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
    "qwen3_5_text": ("Qwen3_5ForCausalLM", _DELTA),
    "qwen3_5_moe_text": ("Qwen3_5MoeForCausalLM", _DELTA | _SHARING_MIXTURE),
    "qwen3_next": ("Qwen3NextForCausalLM", _DELTA | _SHARING_MIXTURE),
    "gemma4_text": ("Gemma4ForCausalLM", _GEMMA4),
    "gemma4_unified_text": (
        "Gemma4UnifiedForCausalLM",
        {key: value for key, value in _GEMMA4.items() if "per_layer" not in key}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    ),
    "lfm2_moe": (
        "Lfm2MoeForCausalLM",
        SHAPE
        | _QWEN_MIXTURE
        | {"num_hidden_layers": 3, "num_dense_layers": 1, "layer_types": ["conv", _FULL, "conv"]},
    ),
    "lfm3": (
        "Lfm3ForCausalLM",
        SHAPE | {"num_hidden_layers": 5, "head_dim": 32, "sliding_window": 8},
    ),
    "gpt_oss": (
        "GptOssForCausalLM",
        SHAPE | _MIXTURE | {"num_local_experts": 4, "head_dim": 32, "sliding_window": 8},
    ),
    "deepseek_v3": ("DeepseekV3ForCausalLM", _LATENT | _GROUPED | {"first_k_dense_replace": 1}),
    "glm4_moe_lite": (
        "Glm4MoeLiteForCausalLM",
        _LATENT | _GROUPED | {"n_group": 1, "topk_group": 1},
    ),
    "glm4": ("Glm4ForCausalLM", SHAPE | {"head_dim": 16}),
    "glm4_moe": (
        "Glm4MoeForCausalLM",
        SHAPE | _GROUPED | {"head_dim": 32, "use_qk_norm": True, "attention_bias": True},
    ),
    "minimax_m2": (
        "MiniMaxM2ForCausalLM",
        SHAPE | _MIXTURE | {"num_local_experts": 4, "head_dim": 32, "rotary_dim": 16},
    ),
    "ministral3": ("Ministral3ForCausalLM", SHAPE | {"head_dim": 32, "rope_parameters": _TEMPERED}),
    "olmo3": ("Olmo3ForCausalLM", SHAPE | {"num_hidden_layers": 4, "sliding_window": 8}),
    "granitemoehybrid": ("GraniteMoeHybridForCausalLM", _GRANITE_HYBRID),
    "nemotron_h": ("NemotronHForCausalLM", _NEMOTRON),
    "ernie4_5": ("Ernie4_5ForCausalLM", SHAPE | {"head_dim": 32}),
    "exaone4": ("Exaone4ForCausalLM", SHAPE | {"sliding_window": None, "layer_types": [_FULL] * 2}),
    "seed_oss": ("SeedOssForCausalLM", SHAPE | {"head_dim": 32}),
    "hunyuan_v1_dense": (
        "HunYuanDenseV1ForCausalLM",
        SHAPE | {"head_dim": 32, "rope_parameters": _ALPHA},
    ),
    "arcee": ("ArceeForCausalLM", SHAPE),
    "gpt2": (
        "GPT2LMHeadModel",
        {key: value for key, value in _NO_KEY_HEADS.items() if key != "intermediate_size"},
    ),
    "bert": ("BertModel", _NO_KEY_HEADS),
}
# The text models of multimodal ones that transformers has no class of their own for.
_SECTIONS = {
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
}
_TOWER = {
    "depth": 1,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_heads": 2,
    "out_hidden_size": 64,
}
_QWEN3_TOWER = _TOWER | {"deepstack_visual_indexes": [0], "num_position_embeddings": 16}
WRAPPED_ROWS = {
    "qwen2_5_vl_text": ("Qwen2_5_VLForConditionalGeneration", SHAPE | _SECTIONS, _TOWER),
    "qwen3_vl_text": (
        "Qwen3VLForConditionalGeneration",
        SHAPE | _SECTIONS | {"head_dim": 16},
        _QWEN3_TOWER,
    ),
    "qwen3_vl_moe_text": (
        "Qwen3VLMoeForConditionalGeneration",
        SHAPE | _SECTIONS | _QWEN_MIXTURE,
        _QWEN3_TOWER,
    ),
}
WRAPPED_ROWS["muse_glimmer_text"] = (
    "MuseGlimmerForConditionalGeneration",
    SHAPE | {"num_hidden_layers": 5, "head_dim": 32, "sliding_window": 8, "post_norm_eps": 1e-8},
    {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2},
    {"out_hidden_size": 128, "projector_hidden_size": 32},
)
_QWEN4 = (
    _DELTA
    | _SHARING_MIXTURE
    | {
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e4,
            "partial_rotary_factor": 0.5,
            "mrope_section": [3, 3, 2],
        },
        "hc_lowrank": 32,
        "output_gate_type": "sigmoid",
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 32,
        "indexer_budget": 16,
        "indexer_compress_ratio": 4,
        "ple_layer_ids": [2],
        "heads_per_ngram": 1,
        "ngram_vocab_size_base": 500,
        "split_ngram_parts": 12,
    }
)
# Those that convert, and that the runtime does not run.
UNRUN_ROWS = {
    "qwen4_exp_text": ("Qwen4ExpForCausalLM", _QWEN4),
    "qwen4_moe_text": ("Qwen4MoeForCausalLM", _QWEN4 | {"ple_layer_ids": []}),
}
WITH_MTP = [
    "qwen3_5_text",
    "qwen3_5_moe_text",
    "qwen3_next",
    "deepseek_v3",
    "glm4_moe_lite",
    "glm4_moe",
]
DECODERS = [model_type for model_type in FAMILY_ROWS if model_type != "bert"]


def tiny_family(folder, model_type, *, fused=False, dtype=None, seed=0, **settings):
    """Save a model of any family. Experts have transformers 5's own names if `fused`.

    Gemma 2 applies its attention cap only with `attn_implementation="eager"`.
    """
    architecture, row = (FAMILY_ROWS | UNRUN_ROWS)[model_type]
    options = {"seed": seed, "dtype": dtype, "save_original_format": not fused}
    return save_tiny(folder, architecture, row | settings, **options)


def tiny_multimodal(folder, model_type):
    """Save one of WRAPPED_ROWS, whole."""
    architecture, text, tower, *outer = WRAPPED_ROWS[model_type]
    return save_tiny(folder, architecture, dict(*outer, text_config=text, vision_config=tower))


def add_mtp_layer(folder):
    """Add a copy of the last layer, with what an MTP layer has besides. transformers saves none."""
    import numpy as np
    from safetensors.numpy import load_file, save_file

    config, tensors = (
        json.loads((folder / "config.json").read_text()),
        load_file(folder / "model.safetensors"),
    )
    layers, width, random = (
        config["num_hidden_layers"],
        config["hidden_size"],
        np.random.default_rng(0),
    )
    if config["model_type"].startswith("qwen"):
        place, own, count = "mtp.layers.0.", "mtp.", "mtp_num_hidden_layers"
        names = ("fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
    else:
        place, own, count = *[f"model.layers.{layers}."] * 2, "num_nextn_predict_layers"
        names = ("eh_proj", "enorm", "hnorm", "shared_head.norm")
    last = f"model.layers.{layers - 1}."
    tensors |= {
        name.replace(last, place): t[::-1].copy() for name, t in tensors.items() if last in name
    }
    for name, shape in zip(names, [(width, 2 * width), *[width] * 3], strict=True):
        tensors[f"{own}{name}.weight"] = random.random(shape, np.float32)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config | {count: 1}))
    return folder
