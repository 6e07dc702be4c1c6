#!/usr/bin/env bash
# Run the tests that need no torch on Windows' Python under Wine. Arguments go to pytest instead
# of the default list of tests. Debian: wine wine64 gcc-mingw-w64-x86-64-win32.
set -euo pipefail
source "$(dirname "$0")/foreign.sh"

root=build/windows
install_python $root win-64 --platform win_amd64 colorama
copy_package $root/site
compile_core $root/site x86_64-w64-mingw32-gcc -DMS_WIN64 -I$root/python/include
x86_64-w64-mingw32-gcc -shared "${objects[@]}" -static-libgcc -L$root/python/libs -lpython3 \
    -o $root/site/llama_convert/native/_core.pyd

# Rust's runtime, in tokenizers, takes its random bytes from a library that Wine 8 lacks.
x86_64-w64-mingw32-gcc -shared -x c - -ladvapi32 -o $root/python/bcryptprimitives.dll <<'C'
#include <windows.h>
#include <ntsecapi.h>
__declspec(dllexport) BOOL ProcessPrng(PBYTE to, SIZE_T size) { return RtlGenRandom(to, size); }
C

export WINEPREFIX=$PWD/$root/wine WINEDEBUG=-all
# No installer or debugger windows; numpy needs Python's own ucrtbase rather than Wine's.
export WINEDLLOVERRIDES='mscoree,mshtml=;winedbg.exe=d;ucrtbase=n,b'
export PYTHONPATH="Z:$PWD/$root/site" PYTHONPYCACHEPREFIX="Z:$PWD/$root/bytecode"
[ -d "$WINEPREFIX" ] || wine winecfg -v win10 </dev/null 2>&1 | cat

[ $# -gt 0 ] || set -- $(torch_free_tests)
# Python cannot start under Wine unless its standard streams are pipes or /dev/null.
wine $root/python/python.exe -m pytest -q -p no:cacheprovider "$@" </dev/null 2>&1 | cat
