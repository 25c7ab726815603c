/* The threads that run `work`, as runtime/thread_pool.py starts them for the JIT. After a fork
 * there are none, and the caller takes their chunks. */

#include "program.h"

#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct thread_pool {
    word *state;
    pid_t process;
    struct worker {
        pthread_t thread;
        sem_t semaphore;
    } workers[];
};

word *state_of(thread_pool *self) { return self->state; }

static int allowed_cpus(void) {
    cpu_set_t cpus;
    return sched_getaffinity(0, sizeof cpus, &cpus) ? sysconf(_SC_NPROCESSORS_ONLN)
                                                    : CPU_COUNT(&cpus);
}

thread_pool *start_pool(int threads) {
    int cpus = allowed_cpus();
    int size = !threads ? limit_by_quota(cpus) : threads < cpus ? threads : cpus;
    size_t state_bytes = (WORKER_SLOTS + size * LINE) * sizeof(word);
    thread_pool *self = malloc(sizeof *self + size * sizeof(struct worker));
    word *state = self ? aligned_alloc(ALIGNMENT, state_bytes) : NULL;
    if (!state) {
        free(self);
        return NULL;
    }
    self->state = memset(state, 0, state_bytes);
    self->process = getpid();
    state[YIELD] = (word)sched_yield;
    state[WAIT] = (word)sem_wait;
    state[WAKE] = (word)sem_post;

    sigset_t all, before; /* signals are for the caller's own threads */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (state[POOL_SIZE] = 1; state[POOL_SIZE] < size; state[POOL_SIZE]++) {
        struct worker *worker = &self->workers[state[POOL_SIZE]];
        word *slot = state + WORKER_SLOTS + state[POOL_SIZE] * LINE;
        slot[POOL] = (word)state;
        slot[NUMBER] = state[POOL_SIZE];
        slot[SEMAPHORE] = (word)&worker->semaphore;
        if (sem_init(&worker->semaphore, 0, 0) ||
            pthread_create(&worker->thread, NULL, program.work, slot))
            break;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return self;
}

void stop_pool(thread_pool *self) {
    __atomic_store_n(&self->state[CLOSING], 1, __ATOMIC_RELEASE);
    for (word number = 1; number < self->state[POOL_SIZE] && self->process == getpid(); number++) {
        sem_post(&self->workers[number].semaphore);
        pthread_join(self->workers[number].thread, NULL);
    }
    free(self->state);
    free(self);
}
