/* The CPU quotas of this process's control groups, found as refimpl/cpus.py finds them. */

#include "program.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifndef PROCESS
#define PROCESS "/proc/self"
#endif

/* Whether a list with commas has this item. */
static bool has_item(const char *list, const char *item) {
    for (;; list++) {
        size_t length = strcspn(list, ",");
        if (length == strlen(item) && !strncmp(list, item, length)) return true;
        if (!*(list += length)) return false;
    }
}

/* The path of this process's group for a controller, which is "" in cgroup v2. It must be freed. */
static char *own_group(const char *controller) {
    FILE *file = fopen(PROCESS "/cgroup", "re");
    char *line = NULL, *found = NULL;
    for (size_t room = 0; file && !found && getline(&line, &room, file) > 0;) {
        char *rest = line;
        strsep(&rest, ":");
        char *controllers = strsep(&rest, ":");
        if (rest && has_item(controllers, controller)) found = strndup(rest, strcspn(rest, "\n"));
    }
    free(line);
    if (file) fclose(file);
    return found;
}

/* mountinfo writes a space or a backslash as \ooo. */
static char *unescaped(char *field) {
    char *to = field;
    for (const char *from = field; *from; to++) {
        bool is_escape = *from == '\\' && sscanf(from + 1, "%3hho", (unsigned char *)to) == 1;
        if (!is_escape) *to = *from;
        from += is_escape ? strnlen(from, 4) : 1;
    }
    *to = 0;
    return field;
}

/* It leaves alone what the file lacks, or gives as "max". */
static void read_numbers(const char *group, const char *name, long long *first, long long *second) {
    char path[2 * PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", group, name);
    FILE *file = fopen(path, "re");
    if (!file) return;
    if (fscanf(file, "%lld", first) == 1 && second && fscanf(file, "%lld", second) != 1) *first = 0;
    fclose(file);
}

/* `cpus`, or the least quota of the groups from `inside` a mount up to the mount itself. */
static int limit_by_groups(int cpus, const char *mount_point, const char *inside, bool is_unified) {
    char group[PATH_MAX];
    snprintf(group, sizeof group, "%s%s/", mount_point, inside);
    for (char *end; (end = strrchr(group, '/')) && end >= group + strlen(mount_point);) {
        *end = 0;
        long long quota = 0, period = 0;
        if (is_unified) {
            read_numbers(group, "cpu.max", &quota, &period);
        } else {
            read_numbers(group, "cpu.cfs_quota_us", &quota, NULL);
            read_numbers(group, "cpu.cfs_period_us", &period, NULL);
        }
        if (quota > 0 && period > 0 && (quota - 1) / period < cpus) cpus = (quota - 1) / period + 1;
    }
    return cpus;
}

/* A line is "id parent device root mount-point options... - kind source options". */
static int limit_by_mount(int cpus, char *line) {
    char *after = strstr(line, " - "), *fields[5];
    if (!after) return cpus;
    bool is_unified = !strncmp(after, " - cgroup2 ", strlen(" - cgroup2 "));
    after[strcspn(after, "\n")] = 0;
    if (!is_unified && (strncmp(after, " - cgroup ", strlen(" - cgroup ")) ||
                        !has_item(strrchr(after, ' ') + 1, "cpu")))
        return cpus;
    for (int at = 0; at < 5; at++)
        if (!(fields[at] = strsep(&line, " "))) return cpus;

    /* A container often sees only its own part of the tree, which starts at `root`. */
    char *root = unescaped(fields[3]), *own = own_group(is_unified ? "" : "cpu");
    size_t length = strcmp(root, "/") ? strlen(root) : 0;
    if (own && !strncmp(own, root, length) && (own[length] == '/' || !own[length]))
        cpus = limit_by_groups(cpus, unescaped(fields[4]), own + length, is_unified);
    free(own);
    return cpus;
}

int limit_by_quota(int cpus) {
    FILE *file = fopen(PROCESS "/mountinfo", "re");
    char *line = NULL;
    for (size_t room = 0; file && getline(&line, &room, file) > 0;) cpus = limit_by_mount(cpus, line);
    free(line);
    if (file) fclose(file);
    return cpus;
}
