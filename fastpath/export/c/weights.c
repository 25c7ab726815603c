/* Mapping the file of weights, once it is known to be the one that was exported with the code. */

#include "program.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

/* The sum of each 32-bit word times its position from the end, as in export/weights.py. The file is
 * read and not mapped for this, so that weights which no run touches take no resident memory. */
static uint64_t checksum(int file) {
    uint32_t block[8192];
    uint64_t sum = 0, sum_of_sums = 0;
    for (ssize_t got; (got = read(file, block, sizeof block)) > 0 || (got < 0 && errno == EINTR);)
        for (ssize_t at = 0; at < got / (ssize_t)sizeof *block; at++)
            sum_of_sums += sum += block[at];
    return sum_of_sums;
}

static truefold_status map_file(int file, const char *path, char **mapped) {
    struct stat facts;
    if (file < 0 || fstat(file, &facts))
        return fail(TRUEFOLD_BAD_WEIGHTS, "%s: %s", path, strerror(errno));
    if ((uint64_t)facts.st_size != program.weights_bytes)
        return fail(TRUEFOLD_BAD_WEIGHTS,
                    "%s: it has %lld bytes, but this model's weights have %lld", path,
                    (long long)facts.st_size, (long long)program.weights_bytes);
    if (checksum(file) != program.weights_checksum)
        return fail(TRUEFOLD_BAD_WEIGHTS, "%s: these are not this model's weights, or are damaged",
                    path);
    char *start = mmap(NULL, program.weights_bytes, PROT_READ, MAP_PRIVATE, file, 0);
    if (start == MAP_FAILED) return fail(TRUEFOLD_SYSTEM, "%s: %s", path, strerror(errno));
    *mapped = start;
    return TRUEFOLD_OK;
}

truefold_status map_weights(const char *path, char **mapped) {
    int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    truefold_status status = map_file(file, path, mapped);
    if (file >= 0) close(file);
    return status;
}
