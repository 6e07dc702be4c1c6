#!/usr/bin/env bash
# Run the tests of the C on a build with ASan and UBSan, made outside the tree. Needs gcc on Linux.
# Arguments go to pytest instead of the default list of tests.
set -euo pipefail
source "$(dirname "$0")/building.sh"
python=$VENV/bin/python

site=$(mktemp -d)
trap 'rm -rf "$site"' EXIT
copy_package "$site"
sanitize=(-fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
# Checks made by calls compile faster than inlined ones.
sanitize+=(--param=asan-instrumentation-with-call-threshold=0)
# MSVC takes none of gcc's extensions, nor arrays of variable length.
warnings=(-Wextra -Wpedantic -Wvla -Werror)
include=$("$python" -c 'import sysconfig; print(sysconfig.get_path("include"))')
compile_core "$site" gcc -fPIC -Og -g1 "${warnings[@]}" "${sanitize[@]}" -I"$include"
gcc -shared -pthread "${sanitize[@]}" "${objects[@]}" -lm \
    -o "$site/llama_convert/native/_core.abi3.so"

[ $# -gt 0 ] || set -- tests/native/{kernels,runtime,system/test_files.py} \
    tests/runtime/test_{context,paged_experts}.py
# Python does not free everything at exit, so leak reports would all be about it. A report ends the
# process, so pytest must not be holding on to stderr. Recording the stack of every allocation would
# take much of the time; a report still has the stack of the fault.
LD_PRELOAD=$(gcc -print-file-name=libasan.so) ASAN_OPTIONS=detect_leaks=0:malloc_context_size=0 \
    PYTHONPATH=$site PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 "$python" -c '
import sys, pytest
from llama_convert.native import _core
if not _core.__file__.startswith(sys.argv[1]):
    sys.exit(f"{_core.__file__} is not the sanitised build")
sys.exit(pytest.main(["-q", "-rfE", "--capture=sys", "-p", "no:cacheprovider", *sys.argv[2:]]))
' "$site" "$@"
