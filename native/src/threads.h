/* Running work on several cores, and what each thread keeps for itself. */
#ifndef LC_THREADS_H
#define LC_THREADS_H

#include "scalar.h"

/* pool.c */

typedef void (*Task)(void *context, size_t item);
typedef void (*GompParallel)(void (*body)(void *), void *data, unsigned threads, unsigned flags);

bool init_pool(void);
/* Run `task` for each item below `count`, on this thread and up to `threads` - 1 others. */
void run_parallel(Task task, void *context, size_t count, size_t threads);
/* Borrow the host's OpenMP team from now on, or stop doing so if given NULL. */
void share_threads(GompParallel);
/* Whether that team has recently been so slow that jobs are running on the pool instead. */
bool team_is_resting(void);
/* The cores that this thread may run on, or the count given to `limit_cores` if that is less. */
size_t usable_cores(void);
void limit_cores(size_t count); /* 0 lifts the limit */

/* scratch.c */

typedef enum { ACTIVATION_SCRATCH, WEIGHT_SCRATCH, SCRATCH_SLOTS } ScratchSlot;

bool init_scratch(void);
/* Memory aligned to a cache line, which this thread keeps until it ends; NULL if there is none. */
uint8_t *thread_scratch(ScratchSlot, size_t bytes);

/* A host may make its threads flush subnormals to zero, as torch.set_flush_denormal does, and
 * results would then depend on the thread. So all arithmetic runs between these two calls. */
#if defined(X86_64)
#define MXCSR_DEFAULT 0x1f80u
#define MXCSR_STATUS 0x003fu
INLINE uint64_t enter_default_floats(void) {
    unsigned mode = _mm_getcsr() & ~MXCSR_STATUS;
    if (mode != MXCSR_DEFAULT) _mm_setcsr(MXCSR_DEFAULT);
    return mode;
}
INLINE void leave_default_floats(uint64_t mode) {
    if (mode != MXCSR_DEFAULT) _mm_setcsr((unsigned)mode);
}
#elif defined(ARM64) && defined(__GNUC__)
INLINE uint64_t enter_default_floats(void) {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    if (mode) __asm__ volatile("msr fpcr, xzr" : : : "memory");
    return mode;
}
INLINE void leave_default_floats(uint64_t mode) {
    if (mode) __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory");
}
#else
INLINE uint64_t enter_default_floats(void) { return 0; }
INLINE void leave_default_floats(uint64_t mode) { (void)mode; }
#endif

#endif
