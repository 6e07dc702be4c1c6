/* Atomics, locks, clocks and threads, on POSIX and on Windows. */
#ifndef LC_SYNC_H
#define LC_SYNC_H

#include "threads.h"

#ifdef _WIN32
#define WIN32_LEAN_AND_MEAN
#include <windows.h>
#else
#include <pthread.h>
#include <sched.h>
#include <time.h>
#include <unistd.h>
#endif

/* Every operation on it is sequentially consistent, except `atomic_publish`: that is ordered only
 * after earlier accesses, so several in a row need not wait for each other. */
typedef volatile int64_t Atomic;

#if defined(__GNUC__) || defined(__clang__)
INLINE int64_t atomic_get(Atomic *a) { return __atomic_load_n(a, __ATOMIC_SEQ_CST); }
INLINE void atomic_set(Atomic *a, int64_t value) { __atomic_store_n(a, value, __ATOMIC_SEQ_CST); }
INLINE void atomic_publish(Atomic *a, int64_t value) {
    __atomic_store_n(a, value, __ATOMIC_RELEASE);
}
INLINE void atomic_fence(void) { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
INLINE int64_t atomic_add(Atomic *a, int64_t n) {
    return __atomic_fetch_add(a, n, __ATOMIC_SEQ_CST);
}
INLINE bool atomic_replace(Atomic *a, int64_t old, int64_t value) {
    return __atomic_compare_exchange_n(a, &old, value, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);
}
#else
INLINE int64_t atomic_get(Atomic *a) { return ReadAcquire64(a); }
INLINE void atomic_set(Atomic *a, int64_t value) { InterlockedExchange64(a, value); }
INLINE void atomic_publish(Atomic *a, int64_t value) { WriteRelease64(a, value); }
INLINE void atomic_fence(void) { MemoryBarrier(); }
INLINE int64_t atomic_add(Atomic *a, int64_t n) { return InterlockedExchangeAdd64(a, n); }
INLINE bool atomic_replace(Atomic *a, int64_t old, int64_t value) {
    return InterlockedCompareExchange64(a, value, old) == old;
}
#endif

INLINE void relax(void) {
#if defined(X86_64)
    _mm_pause();
#elif defined(ARM64) && defined(__GNUC__)
    __asm__ volatile("yield");
#endif
}

#ifdef _WIN32

typedef struct {
    SRWLOCK lock;
    CONDITION_VARIABLE wake;
} Monitor;

INLINE void monitor_init(Monitor *m) {
    InitializeSRWLock(&m->lock);
    InitializeConditionVariable(&m->wake);
}
INLINE void monitor_enter(Monitor *m) { AcquireSRWLockExclusive(&m->lock); }
INLINE void monitor_leave(Monitor *m) { ReleaseSRWLockExclusive(&m->lock); }
INLINE void monitor_wait(Monitor *m) { SleepConditionVariableSRW(&m->wake, &m->lock, INFINITE, 0); }
INLINE void monitor_wake(Monitor *m) { WakeConditionVariable(&m->wake); }
INLINE void yield_core(void) { SwitchToThread(); }

INLINE double seconds(void) {
    LARGE_INTEGER now, rate;
    QueryPerformanceCounter(&now);
    QueryPerformanceFrequency(&rate);
    return (double)now.QuadPart / (double)rate.QuadPart;
}

#define THREAD_FUNCTION(name) DWORD WINAPI name(void *argument)

INLINE bool start_thread(LPTHREAD_START_ROUTINE function, void *argument) {
    HANDLE thread = CreateThread(NULL, 0, function, argument, 0, NULL);
    if (thread) CloseHandle(thread);
    return thread != NULL;
}

#else

typedef struct {
    pthread_mutex_t lock;
    pthread_cond_t wake;
} Monitor;

INLINE void monitor_init(Monitor *m) {
    pthread_mutex_init(&m->lock, NULL);
    pthread_cond_init(&m->wake, NULL);
}
INLINE void monitor_enter(Monitor *m) { pthread_mutex_lock(&m->lock); }
INLINE void monitor_leave(Monitor *m) { pthread_mutex_unlock(&m->lock); }
INLINE void monitor_wait(Monitor *m) { pthread_cond_wait(&m->wake, &m->lock); }
INLINE void monitor_wake(Monitor *m) { pthread_cond_signal(&m->wake); }
INLINE void yield_core(void) { sched_yield(); }

INLINE double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

#define THREAD_FUNCTION(name) void *name(void *argument)

INLINE bool start_thread(void *(*function)(void *), void *argument) {
    pthread_t thread;
    if (pthread_create(&thread, NULL, function, argument)) return false;
    pthread_detach(thread);
    return true;
}

#endif
#endif
