/* The functions of model.h. A workspace holds the frame, the arena, the updates, and then the
 * arenas for sizes that depend on data. */

#include "program.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

struct truefold_model {
    char *weights;
    thread_pool *pool;
    /* The frame that each call starts from, and one for measuring. */
    word *frame, *spare_frame;
    lock measuring, turn;
};

static size_t frame_bytes(void) { return program.frame.count * sizeof(word); }

const truefold_port *model_input(int position) {
    EACH(input, program.inputs)
        if (!is_state(input) && input->passed_at == position) return &input->value.port;
    return NULL;
}

const truefold_port *model_output(int position) {
    bool exists = position >= 0 && position < program.outputs.count;
    return exists ? &program.outputs.items[position].port : NULL;
}

static truefold_status load(truefold_model *self, const char *weights_path, int threads) {
    CHECK(check_cpu());
    CHECK(load_imports());
    CHECK(map_weights(weights_path, &self->weights));
    word *frame = self->frame = malloc(frame_bytes());
    if (frame) memcpy(frame, program.frame.items, frame_bytes());
    if (!frame || !(self->spare_frame = malloc(frame_bytes())) ||
        !(self->pool = start_pool(threads)))
        return fail(TRUEFOLD_SYSTEM, "out of memory");
    frame[BYTECODE] = (word)program.bytecode.items;
    frame[ARGUMENT_LISTS] = (word)program.argument_lists.items;
    frame[THREADS] = state_of(self->pool)[POOL_SIZE];
    EACH(kernel, program.kernels) frame[kernel->at] = (word)kernel->function;
    EACH(weight, program.weights) frame[weight->at] = (word)(self->weights + weight->offset);
    EACH(size, program.sizes) frame[size->at] = -1; /* until a shape gives it a value */
    EACH(input, program.inputs)
        if (is_state(input) &&
            !(frame[input->value.address] = (word)malloc(bytes_of(&input->value, frame) + 1)))
            return fail(TRUEFOLD_SYSTEM, "out of memory");
    model_reset(self);
    return TRUEFOLD_OK;
}

truefold_status model_open(const char *weights_path, int threads, truefold_model **opened) {
    if (opened) *opened = NULL;
    if (!weights_path || !opened || threads < 0)
        return fail(TRUEFOLD_BAD_ARGUMENT, "a pointer is null, or the threads are negative");
    truefold_model *self = calloc(1, sizeof *self);
    if (!self) return fail(TRUEFOLD_SYSTEM, "out of memory");
    add_lock(&self->measuring);
    add_lock(&self->turn);
    truefold_status status = load(self, weights_path, threads);
    if (status) model_close(self);
    else *opened = self;
    return status;
}

void model_close(truefold_model *self) {
    if (!self) return;
    remove_lock(&self->measuring);
    remove_lock(&self->turn);
    if (self->pool) stop_pool(self->pool);
    if (self->weights) munmap(self->weights, program.weights_bytes);
    EACH(input, program.inputs)
        if (self->frame && is_state(input)) free((void *)self->frame[input->value.address]);
    free(self->frame);
    free(self->spare_frame);
    free(self);
}

void model_reset(truefold_model *self) {
    if (!self) return;
    pthread_mutex_lock(&self->turn.mutex);
    EACH(input, program.inputs)
        if (is_state(input))
            memcpy((void *)self->frame[input->value.address], self->weights + input->initial_offset,
                   bytes_of(&input->value, self->frame));
    pthread_mutex_unlock(&self->turn.mutex);
}

static truefold_status bind_sizes(word *frame, const truefold_tensor *inputs) {
    EACH(input, program.inputs) {
        if (is_state(input)) continue;
        const value *wanted = &input->value;
        const truefold_tensor *given = &inputs[input->passed_at];
        if (given->rank != wanted->port.rank) return fail_at_shape(frame, wanted, given);
        for (word axis = 0; axis < given->rank; axis++) {
            if (given->shape[axis] < 0) return fail_at_shape(frame, wanted, given);
            if (size_of(wanted, frame, axis) < 0) frame[wanted->shape[axis]] = given->shape[axis];
        }
    }
    return TRUEFOLD_OK;
}

static truefold_status check_shapes(const word *frame, const truefold_tensor *inputs) {
    EACH(input, program.inputs)
        for (word axis = 0; !is_state(input) && axis < input->value.port.rank; axis++)
            if (size_of(&input->value, frame, axis) != inputs[input->passed_at].shape[axis])
                return fail_at_shape(frame, &input->value, &inputs[input->passed_at]);
    return TRUEFOLD_OK;
}

/* Work out every size and address for a workspace that starts at `start`, and where it ends. */
static truefold_status lay_out(const truefold_model *self, word *frame,
                               const truefold_tensor *inputs, word start, word *end) {
    memcpy(frame, self->frame, frame_bytes());
    CHECK(bind_sizes(frame, inputs));
    frame[ARENA] = aligned(start + frame_bytes());
    word stopped = program.run(frame, 0, INT64_MAX, NULL);
    if (stopped) return fail_at(frame, ~stopped);
    CHECK(check_shapes(frame, inputs));
    *end = frame[ARENA_END];
    EACH(update, program.updates) {
        word bytes = update->is_in_place ? 0 : bytes_of(&update->value, frame);
        if (bytes > TOO_MANY_BYTES || *end > TOO_MANY_BYTES) return fail_at(frame, -1);
        frame[update->value.address] = *end;
        *end += aligned(bytes);
    }
    EACH(output, program.outputs)
        if (bytes_of(output, frame) > TOO_MANY_BYTES) return fail_at(frame, -1);
    return TRUEFOLD_OK;
}

static truefold_status require_pointers(const void *self, const void *inputs, const void *outputs,
                                        const void *last) {
    bool are_given = self && (inputs || !model_input(0)) && (outputs || !model_output(0)) && last;
    return are_given ? TRUEFOLD_OK : fail(TRUEFOLD_BAD_ARGUMENT, "a pointer is null");
}

static void set_shapes(const word *frame, truefold_tensor *outputs) {
    EACH(output, program.outputs) {
        outputs->rank = output->port.rank;
        for (word axis = 0; axis < output->port.rank; axis++)
            outputs->shape[axis] = size_of(output, frame, axis);
        outputs++;
    }
}

truefold_status model_measure(truefold_model *self, const truefold_tensor *inputs,
                              truefold_tensor *outputs, size_t *workspace_bytes) {
    CHECK(require_pointers(self, inputs, outputs, workspace_bytes));
    word end, *frame = self->spare_frame;
    pthread_mutex_lock(&self->measuring.mutex);
    truefold_status status = lay_out(self, frame, inputs, 0, &end);
    if (!status) {
        *workspace_bytes = (size_t)end + ALIGNMENT - 1; /* so that it may start anywhere */
        set_shapes(frame, outputs);
        EACH(output, program.outputs) outputs++->bytes = bytes_of(output, frame);
    }
    pthread_mutex_unlock(&self->measuring.mutex);
    return status;
}

static truefold_status run_and_commit(memory *lent, word *pool) {
    word *frame = lent->frame;
    if (is_watched()) {
        CHECK(run_watched(lent, pool));
    } else {
        for (word at = frame[FIRST_STEP]; at;) {
            at = program.run(frame, at, INT64_MAX, pool);
            if (at >= 0) continue;
            at = ~at;
            CHECK(resume(lent, &at));
        }
    }
    EACH(update, program.updates) {
        word target = frame[program.inputs.items[update->input].value.address];
        word bytes = update->is_in_place ? 0 : bytes_of(&update->value, frame);
        if (bytes) memcpy((void *)target, (void *)frame[update->value.address], bytes);
    }
    return TRUEFOLD_OK;
}

static truefold_status run(truefold_model *self, const truefold_tensor *inputs, memory *lent,
                           void *workspace, size_t workspace_bytes) {
    word start = aligned((word)workspace), end = start + frame_bytes(), *frame = (word *)start;
    if ((size_t)(end - (word)workspace) <= workspace_bytes)
        CHECK(lay_out(self, frame, inputs, start, &end));
    if ((size_t)(end - (word)workspace) > workspace_bytes)
        return fail(TRUEFOLD_BAD_SIZE, "a workspace of %zu bytes is too small", workspace_bytes);
    lent->frame = frame;
    lent->fixed_end = aligned(end);
    lent->limit = (word)workspace + workspace_bytes;
    CHECK(attach_all(lent, inputs));
    if (program.updates.count) pthread_mutex_lock(&self->turn.mutex);
    truefold_status status = run_and_commit(lent, frame[THREADS] > 1 ? state_of(self->pool) : NULL);
    if (program.updates.count) pthread_mutex_unlock(&self->turn.mutex);
    return status;
}

truefold_status model_run(truefold_model *self, const truefold_tensor *inputs,
                          const truefold_tensor *outputs, void *workspace, size_t workspace_bytes) {
    CHECK(require_pointers(self, inputs, outputs, workspace));
    return run(self, inputs, &(memory){.outputs = outputs}, workspace, workspace_bytes);
}

truefold_status model_run_dynamic(truefold_model *self, const truefold_tensor *inputs,
                                  truefold_tensor *outputs, void *workspace,
                                  size_t *workspace_bytes) {
    CHECK(require_pointers(self, inputs, outputs, workspace_bytes ? workspace : NULL));
    memory lent = {.outputs = outputs, .wanted_outputs = outputs};
    truefold_status status = run(self, inputs, &lent, workspace, *workspace_bytes);
    if (!status) set_shapes(lent.frame, outputs);
    if (lent.wanted_limit) *workspace_bytes = lent.wanted_limit - (word)workspace + ALIGNMENT;
    return status;
}
