/* The message of each thread's last error, in the words that the JIT uses. */

#include "program.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static _Thread_local char message[2048];

const char *model_error(void) { return message; }

#define APPEND(...) \
    snprintf(message + strlen(message), sizeof message - strlen(message), __VA_ARGS__)

truefold_status fail(truefold_status status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    return status;
}

static void append_sizes(const word *frame, const char *lead) {
    EACH(size, program.sizes) {
        if (frame[size->at] < 0) continue;
        APPEND("%s%s = %" PRId64, lead, size->name, frame[size->at]);
        lead = ", ";
    }
}

truefold_status fail_at(const word *frame, word at) {
    EACH(fault, program.faults) {
        if (fault->at != at || fault->check != frame[FAILED_CHECK]) continue;
        fail(fault->status, "%s", fault->before);
        if (fault->status == TRUEFOLD_BAD_INDEX)
            APPEND("index %" PRId64 " is out of range for an axis of size %" PRId64,
                   frame[BAD_INDEX], frame[AXIS_SIZE]);
        else if (fault->status == TRUEFOLD_KERNEL_FAILED)
            APPEND("its kernel failed with status %" PRId64, frame[BAD_INDEX]);
        else append_sizes(frame, " with ");
        APPEND("%s", fault->after);
        return fault->status;
    }
    fail(TRUEFOLD_BAD_SIZE, "a run needs more memory than there can be");
    append_sizes(frame, " with ");
    return TRUEFOLD_BAD_SIZE;
}

truefold_status fail_at_shape(const word *frame, const value *wanted,
                              const truefold_tensor *given) {
    fail(TRUEFOLD_BAD_SIZE, "input '%s' must be %s, not ", wanted->label, wanted->port.type);
    if (given->rank != wanted->port.rank) {
        APPEND("of rank %" PRId64, given->rank);
        return TRUEFOLD_BAD_SIZE;
    }
    for (word axis = 0; axis < given->rank; axis++)
        APPEND("%s%" PRId64, axis ? ", " : "[", given->shape[axis]);
    APPEND("]");
    append_sizes(frame, ", with ");
    return TRUEFOLD_BAD_SIZE;
}
