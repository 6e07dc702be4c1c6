/* A pool of helper threads that share a job's items with the calling thread. The caller takes over
 * the items of a helper that is late, so it waits only for items that are already running.
 *
 * One caller has the pool at a time; any other works alone, since the cores are taken anyway. */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE /* sched_getaffinity */
#endif
#include "sync.h"

#define MAX_THREADS 256 /* the threads of one job; thread 0 is the caller */
/* A waiting thread keeps its core for this long, which bridges two phases of a forward pass. */
#define SPIN_SECONDS 20e-6
/* A helper then offers its core to others, but stays awake through the Python between tokens. */
#define AWAKE_SECONDS 400e-6

/* The unclaimed items of one thread: the first in the low half, the end in the high half. */
typedef struct {
    _Alignas(CACHE_LINE) Atomic range;
} Queue;

/* A claim succeeds only while its job is unfinished, so `task` and `context` are read after it. */
typedef struct {
    _Alignas(CACHE_LINE) Task task;
    void *context;
    Atomic threads;
    _Alignas(CACHE_LINE) Atomic unfinished;
    Queue queues[MAX_THREADS];
} Job;

typedef struct {
    _Alignas(CACHE_LINE) Atomic asleep;
    Monitor monitor;
} Helper;

static struct {
    Job job;
    Helper helpers[MAX_THREADS]; /* entry 0 is unused */
    Atomic taken;
    size_t started;
} pool;

static Atomic core_limit; /* 0 for none */

INLINE uint32_t first_item(int64_t range) { return (uint32_t)range; }
INLINE uint32_t end_item(int64_t range) { return (uint32_t)(range >> 32); }
INLINE bool is_empty(int64_t range) { return first_item(range) == end_item(range); }

/* Each thread gets consecutive items, so that it streams through memory, and the same ones in every
 * call, so that it may find their weights in its own cache. */
static void post(Job *job, Task task, void *context, size_t count, size_t threads) {
    job->task = task;
    job->context = context;
    atomic_publish(&job->threads, (int64_t)threads);
    atomic_publish(&job->unfinished, (int64_t)count);
    for (size_t thread = 0; thread < threads; thread++) {
        uint64_t first = count * thread / threads, end = count * (thread + 1) / threads;
        atomic_publish(&job->queues[thread].range, (int64_t)(end << 32 | first));
    }
    atomic_fence();
}

/* A queue's owner takes items from its front, and others from its back. Return how many ran. */
static int64_t run_queue(Job *job, Queue *queue, bool is_own) {
    int64_t done = 0, range;
    while (!is_empty(range = atomic_get(&queue->range))) {
        if (!atomic_replace(&queue->range, range, is_own ? range + 1 : range - (1ll << 32)))
            continue;
        job->task(job->context, is_own ? first_item(range) : end_item(range) - 1);
        done++;
    }
    return done;
}

/* Run this thread's queue, then what is left of the others. True if that finished the job. */
static bool work(Job *job, size_t thread) {
    size_t threads = (size_t)atomic_get(&job->threads);
    if (thread >= threads) return false;
    uint64_t mode = enter_default_floats();
    int64_t done = run_queue(job, &job->queues[thread], true);
    for (size_t step = 1; step < threads; step++)
        done += run_queue(job, &job->queues[(thread + step) % threads], false);
    leave_default_floats(mode);
    return done && atomic_add(&job->unfinished, -done) == done;
}

/* One turn of a wait that began at `start`. Return how long that has lasted. */
static double pause_since(double start) {
    double waited = seconds() - start;
    if (waited < SPIN_SECONDS) relax();
    else yield_core(); /* the thread that we wait for may need this very core */
    return waited;
}

static void await_work(Helper *self, Queue *queue) {
    double start = seconds();
    while (is_empty(atomic_get(&queue->range))) {
        if (pause_since(start) < AWAKE_SECONDS) continue;
        /* The caller fills the queue and then reads `asleep`. This sets `asleep` and then reads the
         * queue, so at least one of the two sees the other's write. */
        monitor_enter(&self->monitor);
        atomic_set(&self->asleep, 1);
        if (is_empty(atomic_get(&queue->range))) monitor_wait(&self->monitor);
        atomic_set(&self->asleep, 0);
        monitor_leave(&self->monitor);
        return;
    }
}

static THREAD_FUNCTION(help) {
    Helper *self = argument;
    size_t thread = (size_t)(self - pool.helpers);
    for (;;) {
        await_work(self, &pool.job.queues[thread]);
        work(&pool.job, thread);
    }
    return 0;
}

/* Return how many threads there are, with the caller. If some fail to start, the others cope. */
static size_t start_helpers(size_t threads) {
    for (; pool.started + 1 < threads; pool.started++) {
        Helper *helper = &pool.helpers[pool.started + 1];
        monitor_init(&helper->monitor);
        if (!start_thread(help, helper)) return pool.started + 1;
    }
    return threads;
}

static void wake(Helper *helper) {
    if (!atomic_get(&helper->asleep) || !atomic_replace(&helper->asleep, 1, 0)) return;
    monitor_enter(&helper->monitor); /* once this is free, the helper is really waiting */
    monitor_leave(&helper->monitor);
    monitor_wake(&helper->monitor);
}

static void run_on_pool(Task task, void *context, size_t count, size_t threads) {
    threads = start_helpers(threads);
    post(&pool.job, task, context, count, threads);
    for (size_t thread = 1; thread < threads; thread++) wake(&pool.helpers[thread]);
    if (work(&pool.job, 0)) return;
    double start = seconds();
    while (atomic_get(&pool.job.unfinished)) pause_since(start);
}

/* An OpenMP team cannot end a job until every member has run, even one with nothing to do. On a
 * busy host that takes a time slice for each job. So the delays are added up, a tenth of the time
 * that passes is taken off the total, and if it exceeds a limit the pool is used for a while. */
#define LATE_MICROSECONDS 1000    /* far longer than waking a thread, and less than a time slice */
#define LIMIT_MICROSECONDS 15000  /* of the total */
#define DECAY 10                  /* microseconds that pass for each one that is taken off */
#define REST_MICROSECONDS 2000000 /* until the team is tried again */

static struct {
    Atomic gomp_parallel;
    Atomic decayed_at; /* when the total of the delays will be back at 0 */
    Atomic rest_ends;
} team;

typedef struct {
    Job job;
    Atomic arrivals, finished_at;
} TeamJob;

INLINE int64_t microseconds(void) { return (int64_t)(seconds() * 1e6); }

static void join_team(void *argument) {
    TeamJob *shared = argument;
    if (work(&shared->job, (size_t)atomic_add(&shared->arrivals, 1)))
        atomic_set(&shared->finished_at, microseconds());
}

static void note_delay(int64_t finished_at) {
    int64_t now = microseconds(), late = now - finished_at, ends = atomic_get(&team.decayed_at);
    if (late < LATE_MICROSECONDS) return;
    ends = (ends > now ? ends : now) + late * DECAY;
    if (ends - now > LIMIT_MICROSECONDS * DECAY) {
        atomic_set(&team.rest_ends, now + REST_MICROSECONDS);
        ends = now;
    }
    atomic_set(&team.decayed_at, ends);
}

static void run_on_team(GompParallel gomp_parallel, Task task, void *context, size_t count,
                        size_t threads) {
    TeamJob shared;
    shared.arrivals = 0;
    post(&shared.job, task, context, count, threads);
    /* The whole team, spare members too: libgomp ends the threads that a region leaves out. */
    gomp_parallel(join_team, &shared, 0, 0);
    note_delay(atomic_get(&shared.finished_at));
}

bool team_is_resting(void) { return microseconds() < atomic_get(&team.rest_ends); }

void share_threads(GompParallel function) {
    atomic_set(&team.gomp_parallel, (intptr_t)function);
    atomic_set(&team.decayed_at, 0);
    atomic_set(&team.rest_ends, 0);
}

void run_parallel(Task task, void *context, size_t count, size_t threads) {
    threads = min_size(min_size(threads, count), MAX_THREADS);
    GompParallel gomp_parallel = (GompParallel)(intptr_t)atomic_get(&team.gomp_parallel);
    if (threads > 1 && gomp_parallel && !team_is_resting()) {
        run_on_team(gomp_parallel, task, context, count, threads);
    } else if (threads > 1 && atomic_replace(&pool.taken, 0, 1)) {
        run_on_pool(task, context, count, threads);
        atomic_publish(&pool.taken, 0);
    } else {
        for (size_t item = 0; item < count; item++) task(context, item);
    }
}

#ifdef _WIN32

bool init_pool(void) { return true; }

static size_t allowed_cores(void) {
    DWORD_PTR allowed, all;
    size_t count = 0;
    if (GetProcessAffinityMask(GetCurrentProcess(), &allowed, &all))
        for (; allowed; allowed &= allowed - 1) count++;
    /* The mask is empty for a process that spans processor groups. */
    return count ? count : max_size(1, GetActiveProcessorCount(ALL_PROCESSOR_GROUPS));
}

#else

/* A forked child has neither our helpers nor OpenMP's. */
static void forget_threads(void) {
    memset(&pool, 0, sizeof pool);
    share_threads(NULL);
}

bool init_pool(void) { return pthread_atfork(NULL, NULL, forget_threads) == 0; }

static size_t allowed_cores(void) {
#ifdef __linux__
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) return (size_t)CPU_COUNT(&allowed);
#endif
    long online = sysconf(_SC_NPROCESSORS_ONLN);
    return online > 0 ? (size_t)online : 1;
}

#endif

void limit_cores(size_t count) { atomic_set(&core_limit, (int64_t)count); }

size_t usable_cores(void) {
    size_t limit = (size_t)atomic_get(&core_limit);
    return limit ? min_size(limit, allowed_cores()) : allowed_cores();
}
