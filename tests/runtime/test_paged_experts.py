"""Under a budget, a mixture gives the bits that it gives when it is mapped whole."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from llama_convert.loader import ExpertCache
from llama_convert.runtime import Decoder
from support.random_models import MIXTURE, random_model, random_tokens
from support.reference import assert_same_bits

GRANITE = {"model_type": "granitemoe", "num_local_experts": 6, "num_experts_per_tok": 3}
WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
MODELS = {
    "a tensor for each expert": ("q8_0", MIXTURE),
    "floats": ("bf16", MIXTURE),
    "stacks": ("q4_0", GRANITE),
    "k-quants": ("q4_K", GRANITE | WIDE),
}


@pytest.fixture(scope="module", params=MODELS)
def path(request, tmp_path_factory):
    dtype, settings = MODELS[request.param]
    return random_model(tmp_path_factory.mktemp("mixture") / "model.bin", dtype, **settings)


def paged(path, slots):
    with ExpertCache(path, slots) as cache:
        return Decoder(path, expert_budget=cache.nbytes)


def logits(decoder, seed=0):
    context, ids = decoder.context(), random_tokens(30, seed)
    return np.vstack([context.feed(ids, all_logits=True), *(context.feed([n]) for n in ids[:6])])


@pytest.mark.parametrize("slots", [1, 2, 4, 6])
def test_the_same_bits_with_any_budget(path, slots):
    with paged(path, slots) as decoder:
        assert_same_bits(logits(decoder), logits(Decoder(path)))
        assert decoder.expert_cache.slots == slots
        assert (decoder.expert_cache.stats.evictions > 0) == (slots < 6)


def test_experts_that_are_in_slots_are_used_before_they_are_evicted(path):
    with paged(path, 4) as decoder:
        read = []
        for _ in range(2):
            decoder.context().feed(random_tokens(60), all_logits=True)  # wants all 6
            read.append(decoder.expert_cache.stats.bytes_read - sum(read))
    assert read[1] == read[0] * 2 // 6


def test_threads_share_the_slots(path):
    with paged(path, 3) as decoder, ThreadPoolExecutor(3) as threads:
        for seed, found in enumerate(threads.map(logits, [decoder] * 6, range(6))):
            assert_same_bits(found, logits(Decoder(path), seed))


def test_a_budget_below_one_expert_a_layer_is_refused(path):
    with pytest.raises(ValueError, match="too small"):
        Decoder(path, expert_budget=100)
