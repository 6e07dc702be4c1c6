import math

import pytest
import torch

from llama_convert import native
from llama_convert.convert.cli.generate_in_torch import Streamer
from llama_convert.convert.reports.quality import compare_on_text
from llama_convert.format import FormatError
from llama_convert.loader.torch import load_model, load_tokenizer
from support.running import pretrained, rewritten
from support.tiny_models import PROSE, SHAPE, save_tiny, tiny_llama, tiny_mixtral, tiny_tokenizer


def test_generate_prints_the_likeliest_tokens_and_names_its_kernel(cli, llama, converted, capsys):
    path = converted(llama, "q8_0")
    result = cli("generate", path, "The ferry", "-n", 6)
    tokenizer = load_tokenizer(path)
    prompt = tokenizer("The ferry", return_tensors="pt")
    capsys.readouterr()
    load_model(path).generate(**prompt, max_new_tokens=6, streamer=Streamer(tokenizer))
    assert (result.exit_code, result.stdout) == (0, capsys.readouterr().out)
    assert result.stderr.startswith(f"kernel: {native.isa()} (q8_0)")
    assert "6 tokens in" in result.stderr
    assert "kernel: torch (float32)" in cli("generate", converted(llama), "a", "-n", 1).stderr


def test_streamed_text_keeps_lines_and_escapes_control_codes(capsys):
    tokenizer = tiny_tokenizer()
    streamer = Streamer(tokenizer)
    for token in tokenizer.encode("-one\n\ttwo \x1b[2J\r Zoë"):
        streamer.put(torch.tensor([token]))
    streamer.end()
    assert capsys.readouterr().out == "one\n\ttwo \\x1b[2J\\r Zoë\n"


def test_generate_uses_a_chat_template_unless_told_not_to(cli, llama, converted, tmp_path):
    template = {"chat_template.jinja": b"Nobody on board {{ messages[0].content }} knew"}
    path = rewritten(converted(llama), tmp_path / "chat.bin", assets=template)
    chat = cli("generate", path, "x", "-n", 4).stdout
    assert chat == cli("generate", path, "Nobody on board x knew", "-n", 4, "--no-chat").stdout
    assert chat != cli("generate", path, "x", "-n", 4, "--no-chat").stdout
    assert "no chat template" in cli("generate", converted(llama), "x", "--chat").stderr
    broken = rewritten(path, tmp_path / "bad.bin", assets={"chat_template.jinja": b"{{"})
    assert "cannot use its chat template" in cli("generate", broken, "x").stderr


def test_generate_keeps_within_the_context(cli, llama, converted):
    assert "\n2 tokens in" in cli("generate", converted(llama), "#" * 254).stderr
    assert "context of 256" in cli("generate", converted(llama), "#" * 256).stderr
    assert cli("generate", converted(llama), "").exit_code == 2


def test_generate_with_an_expert_budget(cli, tmp_path, converted):
    path = converted(tiny_mixtral(tmp_path), "q8_0")
    paged = cli("generate", path, "The ferry", "-n", 5, "--expert-budget", "150K")
    assert paged.stdout == cli("generate", path, "The ferry", "-n", 5).stdout
    assert "misses" in paged.stderr
    assert cli("generate", path, "x", "--expert-budget", "lots").exit_code == 2


def test_a_model_without_a_head_is_refused(cli, tmp_path, converted):
    folder = save_tiny(tmp_path, "LlamaModel", SHAPE)
    result = cli("generate", converted(folder), "x")
    assert (result.exit_code, "does not generate" in result.stderr) == (1, True)
    with pytest.raises(FormatError, match="does not predict"):
        compare_on_text(str(folder), str(folder), PROSE)


def test_quality_matches_torchs_own_measures(llama, tmp_path):
    other = tiny_llama(tmp_path, seed=1)
    tokens = tiny_tokenizer()(PROSE, return_tensors="pt").input_ids
    with torch.no_grad():
        a, b = (pretrained(folder)(tokens, labels=tokens) for folder in (llama, other))
    first, second = (torch.distributions.Categorical(logits=r.logits[0, :-1]) for r in (a, b))
    wanted = (
        tokens.shape[1] - 1,
        math.exp(a.loss),
        math.exp(b.loss),
        torch.distributions.kl_divergence(first, second).mean().item(),
        (first.mode == second.mode).float().mean().item(),
    )
    assert compare_on_text(str(llama), str(other), PROSE) == pytest.approx(wanted, rel=1e-4)


def test_quality_of_a_long_text_against_a_lossless_copy(llama, converted):
    quality = compare_on_text(str(llama), str(converted(llama)), PROSE * 5)
    assert quality.tokens == len(tiny_tokenizer().encode(PROSE * 5)) - 1 > 256
    assert quality[2:] == (quality.perplexity_a, 0, 1)


def test_quality_refusals_name_what_the_user_gave(llama, tmp_path):
    with pytest.raises(ValueError, match="too short"):
        compare_on_text(str(llama), str(llama), "")
    torch.save({"w": torch.zeros(2)}, tmp_path / "lone.pth")
    with pytest.raises(FormatError, match=r"lone\.pth: it has no config"):
        compare_on_text(str(llama), str(tmp_path / "lone.pth"), PROSE)
