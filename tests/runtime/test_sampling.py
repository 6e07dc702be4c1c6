import numpy as np
import pytest
import torch
import transformers

from llama_convert.runtime.sampling import Sampler

LOGITS = np.random.default_rng(0).standard_normal(12, np.float32) * 2


@pytest.mark.parametrize(
    "settings",
    [{}, {"top_k": 3}, {"top_p": 0.8}, {"top_k": 5, "top_p": 0.8}, {"min_p": 0.3}],
    ids=str,
)
def test_tokens_are_drawn_as_often_as_transformers_would(settings):
    draws = 2000
    steps = [
        transformers.TemperatureLogitsWarper(1.5),
        transformers.TopKLogitsWarper(settings.get("top_k", len(LOGITS))),
        transformers.TopPLogitsWarper(settings.get("top_p", 1.0)),
        transformers.MinPLogitsWarper(settings.get("min_p", 0.0)),
    ]
    scores = transformers.LogitsProcessorList(steps)(
        torch.tensor([[0]]), torch.tensor(LOGITS[None])
    )
    chances = scores[0].softmax(-1).numpy()
    samplers = (Sampler(temperature=1.5, seed=n, settings=settings) for n in range(draws))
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


def test_the_callers_cut_offs_overrule_the_models():
    def drawn(**options):
        sampler = Sampler(temperature=9, seed=0, settings={"top_k": 2}, **options)
        return len({sampler.pick(LOGITS) for _ in range(300)})

    assert (drawn(), drawn(top_k=4)) == (2, 4)


def test_a_way_of_drawing_that_is_lacking_is_refused_only_when_drawing():
    assert Sampler(settings={"typical_p": 0.5}).pick(LOGITS) == LOGITS.argmax()
    with pytest.raises(ValueError, match="--set typical_p=null"):
        Sampler(temperature=1, settings={"typical_p": 0.5})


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
