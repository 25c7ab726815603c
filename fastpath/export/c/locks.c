/* Locks that a fork waits for. A child would otherwise inherit one that no thread can release, and
 * state that is half written. */

#include "program.h"

static lock list = {PTHREAD_MUTEX_INITIALIZER}; /* the first guards the links */

static void take_all(void) {
    for (lock *entry = &list; entry; entry = entry->next) pthread_mutex_lock(&entry->mutex);
}

static void release_all(void) {
    for (lock *entry = list.next; entry; entry = entry->next) pthread_mutex_unlock(&entry->mutex);
    pthread_mutex_unlock(&list.mutex);
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(take_all, release_all, release_all);
}

void add_lock(lock *entry) {
    pthread_mutex_init(&entry->mutex, NULL);
    pthread_mutex_lock(&list.mutex);
    entry->next = list.next;
    list.next = entry;
    pthread_mutex_unlock(&list.mutex);
}

void remove_lock(lock *entry) {
    pthread_mutex_lock(&list.mutex);
    lock *before = &list;
    while (before->next != entry) before = before->next;
    before->next = entry->next;
    pthread_mutex_unlock(&list.mutex);
}
