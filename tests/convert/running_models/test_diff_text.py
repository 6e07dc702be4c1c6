import json
import math

import numpy as np
import pytest
import torch

from llama_convert.convert.divergence import divergence
from llama_convert.convert.reports import quality as scoring
from llama_convert.convert.reports.quality import compare_on_text as compare_many
from llama_convert.format import FormatError
from llama_convert.loader import load
from support.running import pretrained, rewritten
from support.tiny_models import PROSE, SHAPE, save_tiny, tiny_llama, tiny_tokenizer


def compare_on_text(a, b, text):
    return compare_many(a, [b], text)[0]


def test_quality_matches_torchs_own_measures(folder, tmp_path):
    other = tiny_llama(tmp_path, seed=1)
    tokens = tiny_tokenizer()(PROSE, return_tensors="pt").input_ids
    with torch.no_grad():
        a, b = (pretrained(model)(tokens, labels=tokens) for model in (folder, other))
    first, second = (torch.distributions.Categorical(logits=r.logits[0, :-1]) for r in (a, b))
    kl = torch.distributions.kl_divergence(first, second)
    wanted = (
        tokens.shape[1] - 1,
        math.exp(a.loss),
        math.exp(b.loss),
        kl.mean().item(),
        (first.mode == second.mode).float().mean().item(),
        kl.std().item() / math.sqrt(len(kl)),
        kl.quantile(0.99).item(),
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
    assert quality[2:] == (quality.perplexity_a, 0, 1, 0, 0)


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


@pytest.mark.parametrize("kept_bytes", [1 << 30, 1], ids=["at once", "in parts"])
def test_many_files_score_as_each_would_alone(
    cli, llama, converted, tmp_path, monkeypatch, cache_folder, kept_bytes
):
    def counting(self, original, advance, compute=scoring.Reference.compute):
        computed.append(self.tokens)
        compute(self, original, advance)

    (text := tmp_path / "text").write_text(PROSE * 5)
    files = [converted(llama, name, "model.gguf") for name in ("q4_0", "q5_1", None)]
    alone, computed = [compare_on_text(str(llama), str(file), PROSE * 5) for file in files], []
    monkeypatch.setattr(scoring.Reference, "compute", counting)
    monkeypatch.setattr(scoring, "_KEPT_BYTES", kept_bytes)
    result = cli("diff", llama, *files, "--text", text, "--json")
    models = json.loads(result.stdout)["models"]
    assert [model["text"] for model in models] == [quality._asdict() for quality in alone]
    assert (sum(computed), len(computed) > 1) == (alone[0].tokens, kept_bytes == 1)
    assert [model["size"] for model in models] == [file.stat().st_size for file in files]
    assert (result.exit_code, [model["differs"] for model in models]) == (1, [True, True, False])
    assert not list(cache_folder.glob("*.variant"))


def test_the_table_has_a_row_for_each_model_and_not_each_part(cli, llama, converted, tmp_path):
    (text := tmp_path / "text").write_text(PROSE)
    parts = sorted(converted(llama, None, "a.gguf", max_shard_size="200K").parent.glob("*.gguf"))
    same = cli("diff", llama, *parts, converted(llama))
    assert (len(parts) > 1, same.exit_code, same.stdout.count(" equal\n")) == (True, 0, 2)
    result = cli("diff", llama, *parts, converted(llama, "q8_0"), "--text", text)
    _, heading, whole, quantised, _ = map(str.split, result.stdout.splitlines())
    assert (result.exit_code, heading[:4]) == (1, ["model", "size", "bits", "KL"])
    assert (whole[0], whole[2], whole[6]) == (str(parts[0]), "32.00", "100.0%")
    assert 8.5 <= float(quantised[2]) < 9 and 0 < float(quantised[3]) < float(quantised[5])


def test_a_later_file_of_another_model_is_named(cli, llama, converted, tmp_path):
    (text := tmp_path / "text").write_text(PROSE)
    other = tiny_llama(tmp_path / "other", vocab_size=352)
    result = cli("diff", llama, converted(llama), other, "--text", text)
    assert result.exit_code == 2
    assert f"{other}: the models have vocabularies of 320 and 352" in result.stderr
