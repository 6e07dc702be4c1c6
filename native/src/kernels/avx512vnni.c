/* AVX-512 with VNNI. ssse3.c explains the vector operations. */
#include "../kernels.h"

#ifdef X86_64
#include "../avx.h"

BEGIN_TARGET("avx512f,avx512bw,avx512vl,avx512vnni,f16c")
#include "avx512.h"

#define DOT_MNEMONIC "vpdpbusd"
#define DOT_REGISTER "v"
#define DOT_INTRINSIC _mm512_dpbusd_epi32
#include "vnni.h"

END_TARGET

const Kernels avx512vnni_kernels = SIMD_KERNELS("avx512vnni", "avx512");
#endif
