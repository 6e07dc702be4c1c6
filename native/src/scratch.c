/* Working memory that belongs to a thread, so that repeated calls allocate nothing. */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE /* POSIX, under -std=c11 */
#endif
#include <stdlib.h>

#include "sync.h"

typedef struct {
    uint8_t *memory[SCRATCH_SLOTS];
    size_t capacity[SCRATCH_SLOTS];
} Scratch;

static void release(void *pointer) {
    Scratch *scratch = pointer;
    for (int slot = 0; scratch && slot < SCRATCH_SLOTS; slot++) free(scratch->memory[slot]);
    free(scratch);
}

#ifdef _WIN32
static DWORD key;
static void WINAPI release_at_exit(void *pointer) { release(pointer); }
bool init_scratch(void) { return (key = FlsAlloc(release_at_exit)) != FLS_OUT_OF_INDEXES; }
INLINE Scratch *get_scratch(void) { return FlsGetValue(key); }
INLINE bool set_scratch(Scratch *scratch) { return FlsSetValue(key, scratch); }
#else
static pthread_key_t key;
bool init_scratch(void) { return pthread_key_create(&key, release) == 0; }
INLINE Scratch *get_scratch(void) { return pthread_getspecific(key); }
INLINE bool set_scratch(Scratch *scratch) { return pthread_setspecific(key, scratch) == 0; }
#endif

uint8_t *thread_scratch(ScratchSlot slot, size_t bytes) {
    Scratch *scratch = get_scratch();
    if (!scratch) {
        scratch = calloc(1, sizeof *scratch);
        if (!scratch || !set_scratch(scratch)) {
            free(scratch);
            return NULL;
        }
    }
    if (!scratch->memory[slot] || scratch->capacity[slot] < bytes) {
        free(scratch->memory[slot]);
        scratch->memory[slot] = malloc(bytes + CACHE_LINE - 1);
        scratch->capacity[slot] = bytes;
        if (!scratch->memory[slot]) return NULL;
    }
    return scratch->memory[slot] + (0 - (uintptr_t)scratch->memory[slot]) % CACHE_LINE;
}
