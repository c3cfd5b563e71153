/* Runs a plan's steps, and shares the tasks of each among a pool of threads.
 *
 * The pool is our own because OpenMP's and BLAS's spinning threads ruin each other's speed.
 * A task sums in an order that depends on shapes alone, so it does not matter who runs which.
 */

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <time.h>

#define MOST_THREADS 256
#define SPIN_NS 100000   /* covers the Python between two steps */
#define YIELD_NS 2000000 /* after this long without work, a worker sleeps */
#define ASK_NS 100000000 /* between a long WHILE's questions whether to give up */
#define STACK_BYTES (8 << 20) /* glibc's usual; macOS gives a thread 512 KiB, and musl 128 */
#define OWN_LINE _Alignas(128)

typedef int (*kernel_fn)(char **args, int64_t task, char *scratch);

/* The start of every run's frame. Arrays and numbers follow, one word each. */
struct frame {
    int64_t threads, scratch_bytes, data_offset;
    char *scratch, *arena;
    int64_t words[];
};

enum base { ARRAY, NUMBER, ARENA, ADDRESS, CURSOR };

/* In the place of a kernel: the end of a table or of a loop, and the start of either kind. */
enum mark { END, END_LOOP, LOOP, WHILE };

struct step {
    kernel_fn kernel;
    int64_t first_task, tasks, count;
    struct { int64_t base, word, offset; } args[];
};

static struct {
    OWN_LINE atomic_long epoch;
    kernel_fn kernel;
    char **args;
    OWN_LINE atomic_long unfinished;
    atomic_int bad;
    OWN_LINE atomic_int busy, sleepers;
    int64_t threads, scratch_bytes;
    atomic_long size; /* the caller and the workers that did start */
    pthread_mutex_t lock;
    pthread_cond_t wake;
    /* Each thread's next task and its end, in one word. A thread keeps to the same share from
       step to step, so its data stays in its cache, and takes from others when it runs out. */
    struct { OWN_LINE _Atomic uint64_t span; } shares[MOST_THREADS];
} pool;

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static int64_t now_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

/* Owners take from the front and others from the back. Returns -1 if the share is spent. */
static int64_t claim(int64_t share, int is_owner) {
    _Atomic uint64_t *word = &pool.shares[share].span;
    uint64_t span = atomic_load(word);
    for (;;) {
        const uint64_t next = span >> 32, end = span & 0xffffffff;
        if (next >= end) return -1;
        if (atomic_compare_exchange_weak(word, &span, is_owner ? span + (1ULL << 32) : span - 1))
            return is_owner ? next : end - 1;
    }
}

static void work(int64_t self, char *scratch) {
    const int64_t size = atomic_load(&pool.size);
    int64_t done = 0, task;
    for (int64_t i = 0; i < size; i++)
        /* The job cannot change while a claimed task is unfinished, so it is read only now. */
        for (; (task = claim((self + i) % size, i == 0)) >= 0; done++)
            if (pool.kernel(pool.args, task, scratch)) atomic_store(&pool.bad, 1);
    if (done) atomic_fetch_sub(&pool.unfinished, done);
}

static void await_job(long seen) {
    const int64_t start = now_ns();
    for (int64_t waited = 0; waited < YIELD_NS; waited = now_ns() - start) {
        for (int i = 0; i < 64; i++, relax())
            if (atomic_load(&pool.epoch) != seen) return;
        if (waited > SPIN_NS) sched_yield();
    }
    pthread_mutex_lock(&pool.lock);
    atomic_fetch_add(&pool.sleepers, 1);
    while (atomic_load(&pool.epoch) == seen) pthread_cond_wait(&pool.wake, &pool.lock);
    atomic_fetch_sub(&pool.sleepers, 1);
    pthread_mutex_unlock(&pool.lock);
}

static void *worker(void *self) {
    char *scratch = aligned_alloc(128, pool.scratch_bytes);
    while (scratch) {
        const long seen = atomic_load(&pool.epoch);
        work((intptr_t)self, scratch);
        await_job(seen);
    }
    return NULL;
}

/* A forked child has none of the threads, and starts its own when it needs them. */
static void forget_workers(void) {
    pool.threads = 0;
    pool.size = 0;
    pool.busy = 0;
    pool.sleepers = 0;
    for (int i = 0; i < MOST_THREADS; i++) pool.shares[i].span = 0;
}

__attribute__((constructor)) static void survive_fork(void) {
    pthread_atfork(NULL, NULL, forget_workers);
}

static void start_workers(const struct frame *frame) {
    pthread_mutex_init(&pool.lock, NULL);
    pthread_cond_init(&pool.wake, NULL);
    pool.threads = frame->threads < MOST_THREADS ? frame->threads : MOST_THREADS;
    pool.scratch_bytes = frame->scratch_bytes;
    pthread_t thread;
    pthread_attr_t roomy;
    pthread_attr_init(&roomy);
    pthread_attr_setstacksize(&roomy, STACK_BYTES);
    for (pool.size = 1; pool.size < pool.threads; pool.size++) {
        if (pthread_create(&thread, &roomy, worker, (void *)(intptr_t)pool.size)) break;
        pthread_detach(thread);
    }
    pthread_attr_destroy(&roomy);
}

static int run_shared(const struct step *step, char **args, const struct frame *frame) {
    if (!pool.threads) start_workers(frame);
    const int64_t size = pool.size;
    pool.kernel = step->kernel;
    pool.args = args;
    atomic_store_explicit(&pool.bad, 0, memory_order_relaxed);
    atomic_store_explicit(&pool.unfinished, step->tasks, memory_order_relaxed);
    for (int64_t i = 0; i < size; i++) {
        const uint64_t next = step->first_task + (step->tasks * i + size - 1) / size;
        const uint64_t end = step->first_task + (step->tasks * (i + 1) + size - 1) / size;
        atomic_store_explicit(&pool.shares[i].span, next << 32 | end, memory_order_release);
    }
    atomic_fetch_add(&pool.epoch, 1);
    if (atomic_load(&pool.sleepers)) {
        pthread_mutex_lock(&pool.lock);
        pthread_cond_broadcast(&pool.wake);
        pthread_mutex_unlock(&pool.lock);
    }
    work(0, frame->scratch);
    for (int64_t spins = 0; atomic_load(&pool.unfinished); spins++)
        if (spins < 4096) relax(); else sched_yield();
    return atomic_load(&pool.bad);
}

static void find_args(const struct step *step, const struct frame *frame, char *const *cursors,
                      char **args) {
    for (int64_t i = 0; i < step->count; i++) {
        const int64_t word = step->args[i].word;
        uintptr_t base = 0;
        switch (step->args[i].base) {
        case ARRAY: base = *(uintptr_t *)(frame->words[word] + frame->data_offset); break;
        case NUMBER: base = (uintptr_t)&frame->words[word]; break;
        case ARENA: base = (uintptr_t)frame->arena; break;
        case CURSOR: base = (uintptr_t)cursors[word]; break;
        }
        args[i] = (char *)(base + step->args[i].offset);
    }
}

static int run_step(const struct step *step, const struct frame *frame, char *const *cursors) {
    char *args[step->count + 1];
    find_args(step, frame, cursors, args);
    int bad = 0;
    /* If another Python thread has the pool, this one does its own work. */
    if (step->tasks > 1 && frame->threads > 1 && !atomic_exchange(&pool.busy, 1)) {
        bad = run_shared(step, args, frame);
        atomic_store(&pool.busy, 0);
    } else {
        for (int64_t i = 0; i < step->tasks; i++)
            bad |= step->kernel(args, step->first_task + i, frame->scratch);
    }
    return bad;
}

static const struct step *after(const struct step *step) {
    return (const struct step *)&step->args[step->count];
}

static const struct step *run_steps(const struct step *, const struct frame *, char *const *);

static const struct step *end_of(const struct step *loop) {
    const struct step *step = after(loop);
    for (; (uintptr_t)step->kernel != END_LOOP; step = after(step))
        if ((uintptr_t)step->kernel <= WHILE) step = end_of(step);
    return step;
}

static int gives_up(int (*ask)(void), int64_t *asked) {
    const int64_t now = now_ns(), before = *asked;
    if (before && now - before < ASK_NS) return 0;
    *asked = now;
    return before && ask();
}

/* Its tasks are the laps, and its first task counts the cursors of the loops around it. Each of its
   own has three arguments: a start, a stride, and whether it alternates. A WHILE ends sooner, once
   its first cursor shows false. As that may be never, its last argument says when to give up. */
static const struct step *run_loop(const struct step *loop, const struct frame *frame,
                                   char *const *outer) {
    const int64_t first = loop->first_task, laps = loop->tasks, count = loop->count / 3;
    char *args[loop->count + 1], *cursors[first + count + 1];
    find_args(loop, frame, outer, args);
    for (int64_t i = 0; i < first; i++) cursors[i] = outer[i];
    const struct step *end = loop;
    for (int64_t lap = 0, asked = 0; end && lap < laps; lap++) {
        if ((uintptr_t)loop->kernel == WHILE) {
            if (!*args[0]) return lap ? end : end_of(loop);
            if (lap % 64 == 63 && gives_up((int (*)(void))args[3 * count], &asked)) return NULL;
        }
        for (int64_t i = 0; i < count; i++) {
            char *const *own = &args[3 * i];
            cursors[first + i] = own[0] + (intptr_t)own[1] * (own[2] ? (laps - lap) % 2 : lap);
        }
        end = run_steps(after(loop), frame, cursors);
    }
    return end;
}

/* Runs steps up to an end, and returns that. Returns NULL, at once, if a check fails. */
static const struct step *run_steps(const struct step *step, const struct frame *frame,
                                    char *const *cursors) {
    for (; (uintptr_t)step->kernel > END_LOOP; step = after(step)) {
        if ((uintptr_t)step->kernel <= WHILE) step = run_loop(step, frame, cursors);
        else if (run_step(step, frame, cursors)) step = NULL;
        if (!step) break;
    }
    return step;
}

/* Returns 1 if a check failed. */
int KERNEL(const struct step *steps, const struct frame *frame) {
    return !run_steps(steps, frame, NULL);
}
