#!/usr/bin/env bash
# Run the kernel tests on a build with ASan and UBSan, made outside the tree. Needs gcc on Linux.
# Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${VENV:-.venv}/bin/python

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir "$work/llama_convert"
tar -c --exclude='*.so' --exclude=__pycache__ runtime loader models format native | tar -x -C "$work/llama_convert"

sanitize=(-fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
include=$("$python" -c 'import sysconfig; print(sysconfig.get_path("include"))')
find native/src -name '*.c' | xargs -P "$(nproc)" -I{} \
    gcc -c -fPIC -std=c11 -Og -g1 -ffp-contract=off -Wall -Wextra -Werror "${sanitize[@]}" \
    -DPy_LIMITED_API=0x030B0000 -I"$include" {} -o "$work/llama_convert/{}.o"
gcc -shared -pthread "${sanitize[@]}" $(find "$work" -name '*.o') \
    -o "$work/llama_convert/native/_core.abi3.so"

# Python does not free everything at exit, so leak reports would all be about it. A report ends the
# process, so pytest must not be holding on to stderr.
LD_PRELOAD=$(gcc -print-file-name=libasan.so) ASAN_OPTIONS=detect_leaks=0 \
    PYTHONPATH=$work PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 "$python" -c '
import sys, pytest
from llama_convert.native import _core
if not _core.__file__.startswith(sys.argv[1]):
    sys.exit(f"{_core.__file__} is not the sanitised build")
sys.exit(pytest.main(["-q", "--capture=sys", "-p", "no:cacheprovider", "tests/native/kernels", *sys.argv[2:]]))
' "$work" "$@"
