import json
import math

import numpy as np
import pytest
import torch

from llama_convert.convert.divergence import divergence
from llama_convert.convert.reports.quality import compare_on_text
from llama_convert.format import FormatError
from llama_convert.loader import load
from support.running import pretrained, rewritten
from support.tiny_models import PROSE, SHAPE, save_tiny, tiny_llama, tiny_tokenizer


def test_quality_matches_torchs_own_measures(folder, tmp_path):
    other = tiny_llama(tmp_path, seed=1)
    tokens = tiny_tokenizer()(PROSE, return_tensors="pt").input_ids
    with torch.no_grad():
        a, b = (pretrained(model)(tokens, labels=tokens) for model in (folder, other))
    first, second = (torch.distributions.Categorical(logits=r.logits[0, :-1]) for r in (a, b))
    wanted = (
        tokens.shape[1] - 1,
        math.exp(a.loss),
        math.exp(b.loss),
        torch.distributions.kl_divergence(first, second).mean().item(),
        (first.mode == second.mode).float().mean().item(),
    )
    assert compare_on_text(str(folder), str(other), PROSE) == pytest.approx(wanted, rel=1e-4)


def test_a_tiny_divergence_is_measured_and_banned_tokens_add_none():
    a = np.random.default_rng(0).standard_normal((3, 50_000), np.float32) * 3
    b = a + np.random.default_rng(1).standard_normal(a.shape, np.float32) / 300
    a[:, 0] = b[:, 0] = -np.inf
    pair = (torch.distributions.Categorical(logits=torch.tensor(x).double()) for x in (a, b))
    wanted = torch.distributions.kl_divergence(*pair).numpy()
    assert wanted.max() < 1e-5
    np.testing.assert_allclose(divergence(a, b).kl, wanted, rtol=0.02)


def test_a_long_text_against_a_lossless_copy(folder, converted):
    quality = compare_on_text(str(folder), str(converted(folder)), PROSE * 5)
    assert quality.tokens == len(tiny_tokenizer().encode(PROSE * 5)) - 1 > 256
    assert quality[2:] == (quality.perplexity_a, 0, 1)


def test_refusals_name_what_the_user_gave(llama, tmp_path):
    with pytest.raises(ValueError, match="too short"):
        compare_on_text(str(llama), str(llama), "")
    torch.save({"w": torch.zeros(2)}, tmp_path / "lone.pth")
    with pytest.raises(FormatError, match=r"lone\.pth: it has no config"):
        compare_on_text(str(llama), str(tmp_path / "lone.pth"), PROSE)
    headless = save_tiny(tmp_path / "headless", "LlamaModel", SHAPE)
    with pytest.raises(FormatError, match=r"headless: .*lm_head"):
        compare_on_text(str(headless), str(headless), PROSE)


def test_tokenizers_may_split_differently_but_must_share_a_vocabulary(llama, converted, tmp_path):
    pipeline = json.loads((llama / "tokenizer.json").read_text("utf-8"))

    def compared():
        assets = {"tokenizer.json": json.dumps(pipeline).encode()}
        other = rewritten(converted(llama), tmp_path / "other.bin", assets=assets)
        return compare_on_text(str(llama), str(other), PROSE)

    pipeline["model"]["merges"] = []
    with pytest.warns(UserWarning, match="both get the first one's"):
        assert compared().kl_divergence == 0
    ids = pipeline["model"]["vocab"]
    ids["."], ids[","] = ids[","], ids["."]
    with pytest.raises(FormatError, match="different tokens; compare"):
        compared()


def test_a_folder_and_its_gguf_file_are_compared_tensor_by_tensor(cli, llama, converted, tmp_path):
    (tmp_path / "text").write_text(PROSE)
    lossless = cli("diff", llama, converted(llama, None, "model.gguf"), "--json")
    assert (lossless.exit_code, json.loads(lossless.stdout)["identical"]) == (0, 20)

    quantised = converted(llama, "q8_0", "model.gguf")
    result = cli("diff", quantised, llama, "--text", tmp_path / "text", "--json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["only_in_a"], report["only_in_b"]) == (1, [], [])
    query = report["errors"]["blk.0.attn_q.weight"]
    assert (query["dtypes"], query["shapes"]) == (["q8_0", "f32"], [[64, 64]] * 2)
    assert 0 < query["relative"] < 0.01
    assert 0 < report["text"]["kl_divergence"] < 0.001


def test_a_ruined_model_still_gives_valid_json(cli, llama, converted, tmp_path):
    (tmp_path / "text").write_text(PROSE)
    with load(converted(llama)) as model:
        norm = {"model.norm.weight": model["model.norm.weight"] * np.nan}
    ruined = rewritten(converted(llama), tmp_path / "ruined.bin", tensors=norm)
    result = cli("diff", llama, ruined, "--text", tmp_path / "text", "--json")
    report = json.loads(result.stdout, parse_constant=pytest.fail)
    assert report["errors"]["model.norm.weight"]["relative"] is None
    assert (report["text"]["kl_divergence"], "not finite" in result.stderr) == (None, True)
