import copy
from unittest import mock

import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.t5.modeling_t5 import T5LayerNorm

from llama_convert import native
from llama_convert.loader.torch import load_model
from llama_convert.loader.torch.norms import adopt_norms
from support.running import outputs

WIDTH = 24
X = torch.randn(2, 5, WIDTH, generator=torch.Generator().manual_seed(1))


class Centred(LlamaRMSNorm):
    def forward(self, hidden_states):
        return super().forward(hidden_states - hidden_states.mean(-1, keepdim=True))


class OnePlusWeight(LlamaRMSNorm):
    def forward(self, hidden_states):
        return super().forward(hidden_states) * (1 + 1 / self.weight)


class EpsilonOutsideRoot(LlamaRMSNorm):
    def forward(self, hidden_states):
        root = hidden_states.square().mean(-1, keepdim=True).sqrt()
        return self.weight * hidden_states / (root + self.variance_epsilon)


class Gated(LlamaRMSNorm):
    def forward(self, hidden_states, gate=1):
        return super().forward(hidden_states * gate)


class ChannelsFirst(LlamaRMSNorm):
    def forward(self, hidden_states):
        return super().forward(hidden_states.mT).mT


@pytest.fixture
def kernel():
    with mock.patch.object(native, "rms_norm", wraps=native.rms_norm) as spy:
        yield spy


def adopted(kind):
    """Give a module and, second, an untouched copy."""
    module = kind(WIDTH).requires_grad_(False)
    module.weight += torch.linspace(-0.5, 0.5, WIDTH)
    original = copy.deepcopy(module)
    adopt_norms(module)
    return module, original


@pytest.mark.parametrize("kind", [LlamaRMSNorm, T5LayerNorm])
@pytest.mark.parametrize("x", [X, X.transpose(0, 1), X[0, 0], X[:0]])
def test_plain_norms_run_on_the_kernel(kind, x, kernel):
    module, original = adopted(kind)
    kernel.reset_mock()
    torch.testing.assert_close(module(x), original(x))
    assert kernel.call_count == 1


@pytest.mark.parametrize("kind", [Centred, OnePlusWeight, EpsilonOutsideRoot, Gated, ChannelsFirst])
def test_look_alikes_keep_their_own_code(kind):
    module, _ = adopted(kind)
    assert module.forward.__func__ is kind.forward


def test_other_types_and_gradients_use_the_modules_own_code():
    module, original = adopted(LlamaRMSNorm)
    x = X.clone().requires_grad_()
    found, wanted = (torch.autograd.grad(norm(x).sum(), x)[0] for norm in (module, original))
    assert torch.equal(found, wanted)
    assert torch.equal(module.bfloat16()(X.bfloat16()), original.bfloat16()(X.bfloat16()))


def test_a_copy_follows_its_own_weight_and_epsilon():
    module, original = adopted(LlamaRMSNorm)
    twin = copy.deepcopy(module)
    for changed in (twin, original):
        changed.weight *= 2
        changed.variance_epsilon = 0.5
    torch.testing.assert_close(twin(X), original(X))


@pytest.mark.parametrize(("dtype", "calls"), [(None, 0), ("q8_0", 5)])
def test_only_quantised_models_are_changed(llama, converted, kernel, dtype, calls):
    model = load_model(converted(llama, dtype))
    kernel.reset_mock()
    outputs(model)
    assert kernel.call_count == calls
