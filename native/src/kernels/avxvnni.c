/* AVX-VNNI, for processors that have it without AVX-512. */
#include "../kernels.h"

#ifdef AVXVNNI_KERNELS
#include "../avx.h"

BEGIN_TARGET("avx2,f16c,fma,avxvnni")
#include "avx2.h"

#define DOT_MNEMONIC "%{vex%} vpdpbusd"
#define DOT_REGISTER "x"
#define DOT_INTRINSIC _mm256_dpbusd_avx_epi32
#include "vnni.h"

END_TARGET

const Kernels avxvnni_kernels = SIMD_KERNELS("avxvnni", "avx2");
#endif
