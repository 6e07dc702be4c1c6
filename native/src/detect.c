/* Which kernels this processor, and the OS that saves its registers, can run. */
#define _DARWIN_C_SOURCE /* sysctl.h, under -std=c11 */
#include "kernels.h"

#if defined(X86_64)

#ifdef _MSC_VER
#include <intrin.h>
#else
#include <cpuid.h>
#endif

enum { EAX, EBX, ECX, EDX };

#define LEAF1_ECX_SSSE3 (1u << 9)
#define LEAF1_ECX_FMA (1u << 12)
#define LEAF1_ECX_OSXSAVE (1u << 27)
#define LEAF1_ECX_AVX (1u << 28)
#define LEAF1_ECX_F16C (1u << 29)
#define LEAF7_EBX_AVX2 (1u << 5)
#define LEAF7_EBX_AVX512F (1u << 16)
#define LEAF7_EBX_AVX512BW (1u << 30)
#define LEAF7_EBX_AVX512VL (1u << 31)
#define LEAF7_ECX_AVX512VNNI (1u << 11)
#define LEAF7_1_EAX_AVXVNNI (1u << 4)
#define XCR0_AVX 0x06u    /* xmm and ymm */
#define XCR0_AVX512 0xe6u /* those, the masks, and both parts of zmm */

static uint32_t cpuid_subleaf(uint32_t leaf, uint32_t subleaf, int reg) {
#ifdef _MSC_VER
    int values[4];
    __cpuidex(values, (int)leaf, (int)subleaf);
#else
    unsigned values[4];
    __cpuid_count(leaf, subleaf, values[EAX], values[EBX], values[ECX], values[EDX]);
#endif
    return (uint32_t)values[reg];
}

static uint32_t cpuid(uint32_t leaf, int reg) { return cpuid_subleaf(leaf, 0, reg); }

static uint32_t saved_registers(void) {
#if defined(_MSC_VER) && !defined(__clang__)
    return (uint32_t)_xgetbv(0);
#else
    uint32_t low, high;
    __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return low;
#endif
}

static bool has(uint32_t bits, uint32_t wanted) { return (bits & wanted) == wanted; }

#ifdef __APPLE__
#include <sys/sysctl.h>
/* macOS starts to save a thread's AVX-512 registers when it first uses one, so XCR0 says no. */
static bool saves_avx512(void) {
    int enabled = 0;
    size_t size = sizeof enabled;
    return sysctlbyname("hw.optional.avx512f", &enabled, &size, NULL, 0) == 0 && enabled;
}
#else
static bool saves_avx512(void) { return has(saved_registers(), XCR0_AVX512); }
#endif

size_t supported_kernels(const Kernels *tables[MAX_ISAS]) {
    size_t count = 0;
    tables[count++] = &portable_kernels;
    if (!has(cpuid(1, ECX), LEAF1_ECX_SSSE3)) return count;
    tables[count++] = &ssse3_kernels;
    if (!has(cpuid(1, ECX), LEAF1_ECX_OSXSAVE | LEAF1_ECX_AVX | LEAF1_ECX_F16C | LEAF1_ECX_FMA) ||
        !has(saved_registers(), XCR0_AVX) || cpuid(0, EAX) < 7 ||
        !has(cpuid(7, EBX), LEAF7_EBX_AVX2))
        return count;
    tables[count++] = &avx2_kernels;

    bool avx512 = saves_avx512() &&
                  has(cpuid(7, EBX), LEAF7_EBX_AVX512F | LEAF7_EBX_AVX512BW | LEAF7_EBX_AVX512VL);
    bool avx512vnni = avx512 && has(cpuid(7, ECX), LEAF7_ECX_AVX512VNNI);
    const Kernels *vnni = avx512vnni ? &avxvnni_vl_kernels : NULL;
#ifdef AVXVNNI_KERNELS
    if (cpuid(7, EAX) >= 1 && has(cpuid_subleaf(7, 1, EAX), LEAF7_1_EAX_AVXVNNI))
        vnni = &avxvnni_kernels;
#endif
    if (vnni) tables[count++] = vnni;
    if (avx512) tables[count++] = &avx512bw_kernels;
    if (avx512vnni) tables[count++] = &avx512vnni_kernels;
    return count;
}

#else

#if defined(NEON_KERNELS) && defined(__ARM_FEATURE_DOTPROD) /* as on all of Apple's processors */
static bool has_dot_product(void) { return true; }
#elif defined(NEON_KERNELS) && defined(__linux__)
#include <sys/auxv.h>
#define HWCAP_DOT_PRODUCT (1ul << 20) /* HWCAP_ASIMDDP, which older headers lack */
static bool has_dot_product(void) { return getauxval(AT_HWCAP) & HWCAP_DOT_PRODUCT; }
#elif defined(NEON_KERNELS) && defined(_WIN32)
#include <windows.h>
/* PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE, which older headers lack. */
#define FEATURE_DOT_PRODUCT 43
static bool has_dot_product(void) { return IsProcessorFeaturePresent(FEATURE_DOT_PRODUCT); }
#else
#undef NEON_KERNELS
#endif

size_t supported_kernels(const Kernels *tables[MAX_ISAS]) {
    size_t count = 0;
    tables[count++] = &portable_kernels;
#ifdef NEON_KERNELS
    if (has_dot_product()) tables[count++] = &neon_kernels;
#endif
    return count;
}

#endif
