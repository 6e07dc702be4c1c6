import numpy as np
import pytest
import torch
import transformers

from llama_convert.runtime.sampling import Sampler

LOGITS = np.random.default_rng(0).standard_normal(12, np.float32) * 2


@pytest.mark.parametrize(
    "settings",
    [{}, {"top_k": 3}, {"top_p": 0.8}, {"top_k": 5, "top_p": 0.8, "repetition_penalty": 2.0}],
    ids=str,
)
def test_tokens_are_drawn_as_often_as_transformers_would(settings):
    history, draws = [int(LOGITS.argmax()), int(LOGITS.argmin())], 2000
    steps = [
        transformers.RepetitionPenaltyLogitsProcessor(settings.get("repetition_penalty", 1.0)),
        transformers.TemperatureLogitsWarper(1.5),
        transformers.TopKLogitsWarper(settings.get("top_k", len(LOGITS))),
        transformers.TopPLogitsWarper(settings.get("top_p", 1.0)),
    ]
    scores = transformers.LogitsProcessorList(steps)(
        torch.tensor([history]), torch.tensor(LOGITS[None])
    )
    chances = scores[0].softmax(-1).numpy()
    samplers = (Sampler(temperature=1.5, seed=n, history=history, **settings) for n in range(draws))
    shares = np.bincount([s.pick(LOGITS) for s in samplers], minlength=len(LOGITS)) / draws
    np.testing.assert_allclose(shares, chances, atol=0.03)
    assert not shares[chances == 0].any()


def test_a_seed_repeats():
    def sample(seed):
        sampler = Sampler(temperature=1, seed=seed)
        return [sampler.pick(LOGITS) for _ in range(40)]

    assert sample(1) == sample(np.int64(1)) != sample(2)
    assert sample(1) != sample(-1)
    assert sample(None) != sample(None)


def test_the_penalty_applies_to_each_new_token_and_leaves_the_logits_alone():
    logits, sampler = np.float32([3, 2, 1.8, -1]), Sampler(repetition_penalty=2)
    assert [sampler.pick(logits) for _ in range(4)] == [0, 1, 2, 0]
    assert logits[0] == 3


@pytest.mark.parametrize("temperature", [1e-300, 1e-9, 1e30])
def test_extreme_temperatures(temperature):
    sampler = Sampler(temperature=temperature, seed=0)
    drawn = {sampler.pick(LOGITS) for _ in range(100)}
    assert drawn == (set(range(len(LOGITS))) if temperature > 1 else {LOGITS.argmax()})


@pytest.mark.parametrize(
    "settings", [{"temperature": -1}, {"temperature": np.nan}, {"top_k": 0}, {"top_p": 0}], ids=str
)
def test_impossible_settings_are_refused(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        Sampler(**settings)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_logits_that_are_not_finite_are_refused(value):
    with pytest.raises(ValueError, match="overflow"):
        Sampler().pick(np.float32([1, value]))
