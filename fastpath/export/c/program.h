/* What the fixed parts of the library share with each other, and with the generated program.c. */

#define _GNU_SOURCE
#include <pthread.h>
#include <stdbool.h>

#include "layout.h" /* the constants of runtime/layout.py */
#include "model.h"

typedef int64_t word;

/* A tensor as a frame sees it. A size is a slot of the frame or, if negative, the number ~size. */
typedef struct {
    truefold_port port;
    const char *label; /* its name, safe to print */
    word address;
    const word *shape;
    /* For the debug printer: buffers that take turns at one address differ in this. */
    word buffer;
} value;

/* An input of the graph: one that the caller passes, or else state with its initial bytes. */
typedef struct {
    value value;
    word passed_at, initial_offset;
} input;

/* The next value of an input, which is copied there after a run unless it is written in place. */
typedef struct {
    value value;
    word input, is_in_place;
} update;

/* What to say when an instruction fails. A launch has one for each of its checks, from 1. */
typedef struct {
    word at, check;
    truefold_status status;
    const char *before, *after;
} fault;

typedef struct {
    word at;
    const char *name, *sources_json;
    word input_count, output_count;
    const value *arguments;
} launch;

typedef struct { word at; const char *name; } size;
/* The slots of an arena for sizes that depend on data. */
typedef struct { word address, capacity; } arena;
typedef struct { word at; void (*function)(void); } kernel;
typedef struct { word at, offset; } weight;
/* A custom op's C kernel. The code calls it through `pointer`. */
typedef struct { const char *library, *symbol; void **pointer; } import;

#define CHECK(call) \
    for (truefold_status failure = (call); failure;) return failure
#define LIST(type) struct { word count; const type *items; }
#define EACH(name, list) \
    for (__auto_type name = (list).items; name < (list).items + (list).count; name++)

extern const struct program {
    LIST(word) bytecode, argument_lists, frame;
    LIST(kernel) kernels;
    LIST(import) imports;
    LIST(weight) weights;
    LIST(size) sizes;
    LIST(arena) arenas;
    LIST(input) inputs;
    LIST(value) outputs;
    LIST(update) updates;
    LIST(fault) faults;
    LIST(launch) launches;
    uint64_t weights_bytes, weights_checksum;
    const char *extensions; /* that the CPU must have, as ",avx2,fma," */
    /* The functions of runtime/runner.py. */
    word (*run)(word *frame, word at, word budget, word *pool);
    void *(*work)(void *worker);
} program;

/* errors.c: each sets the message of this thread, and gives the status. */
truefold_status fail(truefold_status status, const char *format, ...)
    __attribute__((format(printf, 2, 3)));
truefold_status fail_at(const word *frame, word at);
truefold_status fail_at_shape(const word *frame, const value *wanted, const truefold_tensor *given);

/* cpu.c, imports.c, quota.c, weights.c and thread_pool.c */
truefold_status check_cpu(void);
truefold_status load_imports(void);
int limit_by_quota(int cpus);
truefold_status map_weights(const char *path, char **mapped);
typedef struct thread_pool thread_pool;
thread_pool *start_pool(int threads);
word *state_of(thread_pool *self);
void stop_pool(thread_pool *self);

/* memory.c: what the caller lends to one run. */
#define TOO_MANY_BYTES ((word)1 << 60)
typedef struct {
    word *frame;
    const truefold_tensor *outputs;
    /* In the workspace: where the arenas for sizes from data start, and where they must end. */
    word fixed_end, limit;
    /* What a run that lacked room asks for: the end of the workspace, and the bytes of outputs. */
    word wanted_limit;
    truefold_tensor *wanted_outputs; /* or NULL */
} memory;
truefold_status attach_all(const memory *self, const truefold_tensor *inputs);
truefold_status resume(memory *self, word *at);

/* locks.c */
typedef struct lock {
    pthread_mutex_t mutex;
    struct lock *next;
} lock;
void add_lock(lock *held);
void remove_lock(lock *held);

/* debug.c: run the steps one instruction at a time, as TRUEFOLD_DEBUG asks. */
bool is_watched(void);
truefold_status run_watched(memory *lent, word *pool);
/* arrays.c */
void print_array(const value *tensor, const word *frame);
bool has_nan(const value *tensor, const word *frame);
bool save_array(const value *tensor, const word *frame, const char *path);

static inline word size_of(const value *tensor, const word *frame, word axis) {
    return tensor->shape[axis] < 0 ? ~tensor->shape[axis] : frame[tensor->shape[axis]];
}

static inline word aligned(word bytes) { return (bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT; }

static inline bool is_state(const input *input) { return input->passed_at < 0; }

/* INT64_MAX if that overflows, and 0 while a size is not known. */
static inline word bytes_of(const value *tensor, const word *frame) {
    word bytes = tensor->port.element_bytes;
    for (word axis = 0; axis < tensor->port.rank; axis++) {
        word size = size_of(tensor, frame, axis);
        if (size < 0) return 0;
        if (__builtin_mul_overflow(bytes, size, &bytes)) bytes = INT64_MAX;
    }
    return bytes;
}
