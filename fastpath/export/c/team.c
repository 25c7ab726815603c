/* The threads that run `follow`, as runtime/team.py starts them for the JIT. After a fork there are
 * none, and the leader takes their chunks. */

#include "program.h"

#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct team {
    word *board;
    pid_t process;
    struct follower {
        pthread_t thread;
        sem_t alarm;
    } followers[];
};

word *board_of(team *self) { return self->board; }

static int allowed_cpus(void) {
    cpu_set_t cpus;
    return sched_getaffinity(0, sizeof cpus, &cpus) ? sysconf(_SC_NPROCESSORS_ONLN)
                                                    : CPU_COUNT(&cpus);
}

team *start_team(int threads) {
    int cpus = allowed_cpus();
    int members = !threads ? limit_by_quota(cpus) : threads < cpus ? threads : cpus;
    size_t board_bytes = (SEATS + members * LINE) * sizeof(word);
    team *self = malloc(sizeof *self + members * sizeof(struct follower));
    word *board = self ? aligned_alloc(ALIGNMENT, board_bytes) : NULL;
    if (!board) {
        free(self);
        return NULL;
    }
    self->board = memset(board, 0, board_bytes);
    self->process = getpid();
    board[YIELD] = (word)sched_yield;
    board[WAIT] = (word)sem_wait;
    board[WAKE] = (word)sem_post;

    sigset_t all, before; /* signals are for the caller's own threads */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (board[MEMBERS] = 1; board[MEMBERS] < members; board[MEMBERS]++) {
        struct follower *it = &self->followers[board[MEMBERS]];
        word *seat = board + SEATS + board[MEMBERS] * LINE;
        seat[BOARD] = (word)board;
        seat[NUMBER] = board[MEMBERS];
        seat[ALARM] = (word)&it->alarm;
        if (sem_init(&it->alarm, 0, 0) || pthread_create(&it->thread, NULL, program.follow, seat))
            break;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return self;
}

void stop_team(team *self) {
    __atomic_store_n(&self->board[CLOSING], 1, __ATOMIC_RELEASE);
    for (word number = 1; number < self->board[MEMBERS] && self->process == getpid(); number++) {
        sem_post(&self->followers[number].alarm);
        pthread_join(self->followers[number].thread, NULL);
    }
    free(self->board);
    free(self);
}
