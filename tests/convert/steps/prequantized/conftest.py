import pytest
import torch

from support.tiny_models import tiny_llama


@pytest.fixture(scope="package")
def base(tmp_path_factory):
    return tiny_llama(tmp_path_factory.mktemp("base"), num_hidden_layers=1, dtype=torch.bfloat16)
