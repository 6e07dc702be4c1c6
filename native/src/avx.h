/* The AVX intrinsics, made safe for every compiler. */
#ifndef LC_AVX_H
#define LC_AVX_H

#include <immintrin.h>

/* gcc for Windows spills wide vectors with aligned moves to a stack that it aligns to only 16
 * bytes (gcc bug 54412). These assembler macros turn each into the unaligned move. */
#if defined(_WIN32) && defined(__GNUC__) && !defined(__clang__)
#define REPLACE(aligned, unaligned)                                                                \
    __asm__(".macro " #aligned " operands:vararg\n" #unaligned " \\operands\n.endm")
REPLACE(vmovaps, vmovups);
REPLACE(vmovapd, vmovupd);
REPLACE(vmovdqa, vmovdqu);
REPLACE(vmovdqa32, vmovdqu32);
REPLACE(vmovdqa64, vmovdqu64);
#endif

#endif
