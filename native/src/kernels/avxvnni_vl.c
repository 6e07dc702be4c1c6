/* AVX-VNNI's kernels in AVX-512's encoding, so that processors with only that can run them too. */
#include "../kernels.h"

#ifdef X86_64
#include "../avx.h"

BEGIN_TARGET("avx512f,avx512bw,avx512vl,avx512vnni,f16c,fma")
#include "avx2.h"

#define DOT_MNEMONIC "vpdpbusd"
#define DOT_REGISTER "x"
#define DOT_INTRINSIC _mm256_dpbusd_epi32
#include "vnni.h"

END_TARGET

const Kernels avxvnni_vl_kernels = SIMD_KERNELS("avxvnni", "avx2");
#endif
