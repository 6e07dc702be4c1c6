"""The generated 2 GB model that several benchmarks share."""

from llama_convert.convert import convert

from .harness import WORK

HIDDEN, FEED_FORWARD, KEY_WIDTH, VOCABULARY = 2048, 5632, 256, 32000
LAYERS = 20  # with the widths above, about 2 GB in bf16


def llama_shapes():
    yield "model.embed_tokens.weight", (VOCABULARY, HIDDEN)
    for layer in range(LAYERS):
        for name, shape in {
            "input_layernorm": (HIDDEN,),
            "self_attn.q_proj": (HIDDEN, HIDDEN),
            "self_attn.k_proj": (KEY_WIDTH, HIDDEN),
            "self_attn.v_proj": (KEY_WIDTH, HIDDEN),
            "self_attn.o_proj": (HIDDEN, HIDDEN),
            "post_attention_layernorm": (HIDDEN,),
            "mlp.gate_proj": (FEED_FORWARD, HIDDEN),
            "mlp.up_proj": (FEED_FORWARD, HIDDEN),
            "mlp.down_proj": (HIDDEN, FEED_FORWARD),
        }.items():
            yield f"model.layers.{layer}.{name}.weight", shape
    yield "model.norm.weight", (HIDDEN,)
    yield "lm_head.weight", (VOCABULARY, HIDDEN)


def checkpoint():
    """Return the model as torch.save writes it, in bf16."""
    path = WORK / "llama.pth"
    if not path.exists():
        import torch

        WORK.mkdir(parents=True, exist_ok=True)
        torch.manual_seed(0)
        weights = {name: (torch.randn(shape) * 0.02).bfloat16() for name, shape in llama_shapes()}
        torch.save(weights, path.with_suffix(".partial"))
        path.with_suffix(".partial").rename(path)
    return path


def converted(name, **options):
    """Return the model converted into `name`, whose suffix chooses the format."""
    path = WORK / name
    if not path.exists():
        convert(checkpoint(), path, **options)
    return path
