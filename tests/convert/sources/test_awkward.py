"""The maintainers' awkward inputs, each of which states its own right result."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest

from llama_convert.loader import load

_FOLDER = Path(__file__).resolve().parents[4] / "shared" / "awkward"
_CASES = sorted(path.parent.name for path in _FOLDER.glob("*/case.json"))


@pytest.mark.parametrize("name", _CASES or ["absent"])
def test_case(name, shared, cli, tmp_path, monkeypatch):
    folder = shutil.copytree(shared / "awkward" / name, tmp_path / "case")
    case = json.loads((folder / "case.json").read_text(encoding="utf-8"))
    monkeypatch.chdir(folder)
    before = set(folder.iterdir())
    result = cli(case["input"], "out.bin")

    if case["expect"] == "refused":
        assert result.exit_code == 1
        message = result.stderr.replace(str(folder), "").lower()
        assert [word for word in case["message_should_name"] if word.lower() not in message] == []
        assert set(folder.iterdir()) == before
        return
    assert result.exit_code == 0, result.stderr
    assert set(folder.iterdir()) == before | {folder / "out.bin"}
    with load("out.bin") as model:
        found = {
            name: {
                "dtype": array.dtype.name,
                "shape": list(array.shape),
                "sha256": hashlib.sha256(array.tobytes()).hexdigest(),
            }
            for name, array in model.items()
            if name not in case.get("may_also_have", ())
        }
    assert found == case["tensors"]
