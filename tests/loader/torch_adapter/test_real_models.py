import pytest
import torch
import transformers

from llama_convert.convert import convert
from llama_convert.convert.reports.quality import compare_on_text
from llama_convert.loader.torch import load_generation, load_model, load_tokenizer, save_generation
from support.prose import ESSAY
from support.running import outputs, pretrained

pytestmark = [pytest.mark.hub, pytest.mark.filterwarnings("error::UserWarning:llama_convert")]

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
T5 = "google-t5/t5-small"
MINI = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.fixture
def quantised(hub_model, converted):
    def load(name):
        path = converted(hub_model(name), "q8_0")
        return load_model(path), load_tokenizer(path)

    return load


@pytest.mark.parametrize("name", [SMOL, GPT2, T5, MINI])
def test_lossless_files_give_from_pretraineds_logits(name, hub_model, tmp_path):
    folder, path = hub_model(name), tmp_path / "model.bin"
    convert(folder, path)
    tokens = load_tokenizer(path)(ESSAY[:120], return_tensors="pt").input_ids
    assert tokens[0].tolist() == transformers.AutoTokenizer.from_pretrained(folder).encode(
        ESSAY[:120]
    )
    # Copied, because safetensors may map a tensor off its alignment, and that changes rounding.
    reference = pretrained(folder)._apply(torch.clone)
    assert torch.equal(outputs(load_model(path), tokens), outputs(reference, tokens))


def test_smollm2_answers(cli, hub_model, converted):
    path = converted(hub_model(SMOL), "q8_0")
    assert "Paris" in cli("generate", path, "What is the capital of France?", "-n", 12).stdout


def test_smollm2_loses_little_to_q8_0(hub_model, converted):
    folder = hub_model(SMOL)
    (quality,) = compare_on_text(str(folder), [str(converted(folder, "q8_0"))], ESSAY)
    print(quality)
    assert 0 < quality.kl_divergence <= 0.006
    assert quality.top1_agreement >= 0.94


def test_smollm2_resumes_under_another_layout(quantised, hub_model, converted, tmp_path):
    model, tokenizer = quantised(SMOL)
    prompt = tokenizer(ESSAY[:80], return_tensors="pt")
    options = {"do_sample": True, "eos_token_id": None, "return_dict_in_generate": True}
    torch.manual_seed(0)
    first = model.generate(**prompt, max_new_tokens=6, **options)
    save_generation(model, tmp_path / "state", first.sequences, first.cache)
    torch.manual_seed(0)
    wanted = model.generate(**prompt, max_new_tokens=12, **options).sequences

    other = load_model(converted(hub_model(SMOL), "q8_0"), layout="ssse3")
    tokens, cache = load_generation(other, tmp_path / "state")
    resumed = other.generate(tokens, cache=cache, max_new_tokens=6, **options)
    assert torch.equal(resumed.sequences, wanted)


def test_gpt2_continues_a_list(quantised):
    model, tokenizer = quantised(GPT2)
    prompt = tokenizer("Monday, Tuesday, Wednesday,", return_tensors="pt")
    assert "Thursday, Friday" in tokenizer.decode(model.generate(**prompt, max_new_tokens=4)[0])


def test_t5_translates(quantised):
    model, tokenizer = quantised(T5)
    prompt = tokenizer("translate English to German: The house is wonderful.", return_tensors="pt")
    tokens = model.generate(**prompt, max_new_tokens=12)[0]
    assert tokenizer.decode(tokens, skip_special_tokens=True) == "Das Haus ist wunderbar."


def test_minilm_embeds(quantised, hub_model):
    model, tokenizer = quantised(MINI)
    sentences = "A dog runs in the park.", "A puppy plays outside.", "Interest rates rose again."
    tokens = [tokenizer(sentence, return_tensors="pt").input_ids for sentence in sentences]
    ours, theirs = (
        torch.cat([outputs(encoder, ids).mean(1) for ids in tokens])
        for encoder in (model, pretrained(hub_model(MINI)))
    )
    assert torch.cosine_similarity(ours, theirs).min() > 0.998
    related, unrelated = torch.cosine_similarity(ours[:1], ours[1:])
    assert related > unrelated + 0.2
