/* A pool of helpers that the caller never waits for, except to finish an item they have begun.
 *
 * One caller has the pool at a time; any other works alone, since the cores are taken anyway. */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE /* sched_getaffinity */
#endif
#include "sync.h"

#define MAX_HELPERS 255
/* Long enough to bridge the Python between two products, and about what waking a thread costs. */
#define SPIN_SECONDS 50e-6

typedef struct {
    /* The unclaimed items: the first in the low half, the end in the high half. A claim succeeds
     * only while its job is unfinished, so the fields below are read after claiming. */
    Atomic unclaimed;
    Atomic unfinished;
    Atomic helpers; /* how many may take part */
    Task task;
    void *context;
} Job;

typedef struct {
    Monitor monitor;
    Atomic asleep;
} Helper;

static struct {
    Job job;
    Atomic taken;
    Atomic gomp_parallel;
    size_t started;
    Helper helpers[MAX_HELPERS];
} pool;

INLINE uint32_t first_item(int64_t range) { return (uint32_t)range; }
INLINE uint32_t end_item(int64_t range) { return (uint32_t)(range >> 32); }

static void post(Job *job, Task task, void *context, size_t count, size_t helpers) {
    job->task = task;
    job->context = context;
    atomic_set(&job->helpers, (int64_t)helpers);
    atomic_set(&job->unfinished, (int64_t)count);
    atomic_set(&job->unclaimed, (int64_t)count << 32);
}

/* Seat 0 is the caller's. */
static bool has_work(Job *job, int64_t seat) {
    int64_t range = atomic_get(&job->unclaimed);
    return first_item(range) < end_item(range) && seat <= atomic_get(&job->helpers);
}

/* Odd seats work from the far end, so that two threads meet the same weights in every call and
 * may find them in their own caches. */
static void work(Job *job, int64_t seat) {
    uint64_t mode = enter_default_floats();
    bool backwards = seat % 2;
    for (;;) {
        int64_t range = atomic_get(&job->unclaimed);
        if (first_item(range) == end_item(range) || seat > atomic_get(&job->helpers)) break;
        if (!atomic_replace(&job->unclaimed, range, backwards ? range - (1ll << 32) : range + 1))
            continue;
        job->task(job->context, backwards ? end_item(range) - 1 : first_item(range));
        atomic_add(&job->unfinished, -1);
    }
    leave_default_floats(mode);
}

static THREAD_FUNCTION(help) {
    Helper *self = argument;
    int64_t seat = self - pool.helpers + 1;
    for (;;) {
        work(&pool.job, seat);
        double deadline = seconds() + SPIN_SECONDS;
        while (!has_work(&pool.job, seat) && seconds() < deadline) relax();
        if (has_work(&pool.job, seat)) continue;
        /* The caller posts and then reads `asleep`; this does the reverse, so one sees the other.
         */
        monitor_enter(&self->monitor);
        atomic_set(&self->asleep, 1);
        if (!has_work(&pool.job, seat)) monitor_wait(&self->monitor);
        atomic_set(&self->asleep, 0);
        monitor_leave(&self->monitor);
    }
    return 0;
}

static void start_helpers(size_t count) {
    for (; pool.started < count; pool.started++) {
        Helper *helper = &pool.helpers[pool.started];
        monitor_init(&helper->monitor);
        if (!start_thread(help, helper)) break; /* fewer threads give the same answer */
    }
}

static void wake(Helper *helper) {
    if (!atomic_replace(&helper->asleep, 1, 0)) return;
    monitor_enter(&helper->monitor); /* once this is free, the helper is really waiting */
    monitor_leave(&helper->monitor);
    monitor_wake(&helper->monitor);
}

static void run_on_pool(Task task, void *context, size_t count, size_t helpers) {
    start_helpers(helpers);
    post(&pool.job, task, context, count, helpers);
    for (size_t i = 0; i < min_size(helpers, pool.started); i++) wake(&pool.helpers[i]);
    work(&pool.job, 0);
    double deadline = seconds() + SPIN_SECONDS;
    while (atomic_get(&pool.job.unfinished)) {
        if (seconds() < deadline) relax();
        else yield_core(); /* the helper may be waiting for this very core */
    }
}

typedef struct {
    Job job;
    Atomic seats;
} TeamJob;

static void join_team(void *argument) {
    TeamJob *team = argument;
    work(&team->job, atomic_add(&team->seats, 1));
}

void run_parallel(Task task, void *context, size_t count, size_t threads) {
    size_t helpers = min_size(min_size(threads, count), MAX_HELPERS + 1) - 1;
    GompParallel gomp_parallel = (GompParallel)(intptr_t)atomic_get(&pool.gomp_parallel);
    if (helpers && gomp_parallel) {
        TeamJob team = {.seats = 0};
        post(&team.job, task, context, count, helpers);
        /* The whole team, spare members too: libgomp ends the threads that a region leaves out. */
        gomp_parallel(join_team, &team, 0, 0);
    } else if (helpers && atomic_replace(&pool.taken, 0, 1)) {
        run_on_pool(task, context, count, helpers);
        atomic_set(&pool.taken, 0);
    } else {
        for (size_t item = 0; item < count; item++) task(context, item);
    }
}

void share_threads(GompParallel function) { atomic_set(&pool.gomp_parallel, (intptr_t)function); }

#ifdef _WIN32

bool init_pool(void) { return true; }

size_t usable_cores(void) {
    DWORD_PTR allowed, all;
    size_t count = 0;
    if (GetProcessAffinityMask(GetCurrentProcess(), &allowed, &all))
        for (; allowed; allowed &= allowed - 1) count++;
    /* The mask is empty for a process that spans processor groups. */
    return count ? count : max_size(1, GetActiveProcessorCount(ALL_PROCESSOR_GROUPS));
}

#else

/* A forked child has neither our helpers nor OpenMP's. */
static void forget_threads(void) { memset(&pool, 0, sizeof pool); }

bool init_pool(void) { return pthread_atfork(NULL, NULL, forget_threads) == 0; }

size_t usable_cores(void) {
#ifdef __linux__
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) return (size_t)CPU_COUNT(&allowed);
#endif
    long online = sysconf(_SC_NPROCESSORS_ONLN);
    return online > 0 ? (size_t)online : 1;
}

#endif
