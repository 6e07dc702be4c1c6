# Shared by test-windows.sh and test-arm.sh: set up another platform's Python under build/.
# Needs micromamba, and a virtual environment with pip in $VENV.

source "$(dirname "$0")/building.sh"

# install_python FOLDER CONDA_PLATFORM PIP_ARGUMENT...
install_python() {
    local folder=$1 platform=$2
    shift 2
    [ -e "$folder/installed" ] && return
    rm -rf "$folder"
    micromamba create --quiet --yes --prefix "$PWD/$folder/python" --platform "$platform" \
        --override-channels --channel conda-forge python=3.11
    local dependencies
    mapfile -t dependencies < <("$VENV/bin/python" -c '
import tomllib
with open("pyproject.toml", "rb") as file:
    print(*tomllib.load(file)["project"]["dependencies"], sep="\n")')
    "$VENV/bin/python" -m pip install --quiet --no-compile --only-binary=:all: \
        --python-version 3.11 --target "$folder/site" "$@" \
        "${dependencies[@]}" "numpy<2.4" hypothesis psutil pytest
    touch "$folder/installed"
}

# Test files that import torch, gguf or another oracle cannot be collected there.
torch_free_tests() {
    local oracles='torch|transformers|safetensors|gguf|sentencepiece|onnx|dask|distributed'
    local unusable
    unusable=$(grep -lE "^(import|from) ($oracles)\b" tests/support/*.py |
        sed -E 's|tests/support/(.*)\.py|\|support\\.\1|' | tr -d '\n')
    grep -rLE --include='test_*.py' "^(import|from) ($oracles$unusable)\b" \
        tests/{native,format,compatibility,runtime,loader/experts,loader/state} \
        tests/{loader,convert}/test_*.py | sort
}
