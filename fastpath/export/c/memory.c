/* The memory that a caller lends to a run: checking it, and sharing it out as sizes are bound. */

#include "program.h"

static truefold_status attach(word *frame, const value *tensor, const truefold_tensor *given) {
    word bytes = bytes_of(tensor, frame);
    if (given->bytes < (size_t)bytes)
        return fail(TRUEFOLD_BAD_SIZE, "'%s' needs %lld bytes, not %zu", tensor->label,
                    (long long)bytes, given->bytes);
    if (bytes && (!given->data || (word)given->data % tensor->port.element_bytes))
        return fail(TRUEFOLD_BAD_ARGUMENT, "the data of '%s' is null or misaligned", tensor->label);
    frame[tensor->address] = (word)given->data;
    return TRUEFOLD_OK;
}

static bool overlaps(const word *frame, const value *tensor, word start, word bytes) {
    word first = frame[tensor->address], own = bytes_of(tensor, frame);
    return own && bytes && first < start + bytes && start < first + own;
}

/* Memory that a run writes, for `writer` or else as its workspace, must have no other use. */
static truefold_status require_apart(const word *frame, const value *writer, word start,
                                     word bytes) {
    const value *other = NULL;
    EACH(input, program.inputs)
        if (&input->value != writer && overlaps(frame, &input->value, start, bytes))
            other = &input->value;
    EACH(output, program.outputs)
        if (output != writer && overlaps(frame, output, start, bytes)) other = output;
    if (!other) return TRUEFOLD_OK;
    return fail(TRUEFOLD_BAD_ARGUMENT, "'%s' overlaps '%s', which is written to", other->label,
                writer ? writer->label : "workspace");
}

static truefold_status require_all_apart(const word *frame, word end) {
    CHECK(require_apart(frame, NULL, (word)frame, end - (word)frame));
    EACH(output, program.outputs)
        CHECK(require_apart(frame, output, frame[output->address], bytes_of(output, frame)));
    return TRUEFOLD_OK;
}

truefold_status attach_all(const memory *self, const truefold_tensor *inputs) {
    word *frame = self->frame;
    const truefold_tensor *outputs = self->outputs;
    EACH(input, program.inputs)
        if (!is_state(input)) CHECK(attach(frame, &input->value, &inputs[input->passed_at]));
    EACH(output, program.outputs) CHECK(attach(frame, output, outputs++));
    CHECK(require_all_apart(frame, self->fixed_end));
    EACH(update, program.updates) {
        const value *target = &program.inputs.items[update->input].value;
        CHECK(require_apart(frame, target, frame[target->address], bytes_of(target, frame)));
        if (update->is_in_place) frame[update->value.address] = frame[target->address];
    }
    return TRUEFOLD_OK;
}

static truefold_status reserve_output(memory *self, word position, word bytes) {
    const value *output = &program.outputs.items[position];
    size_t capacity = self->outputs[position].bytes;
    if (capacity >= (size_t)bytes) return attach(self->frame, output, &self->outputs[position]);
    if (self->wanted_outputs) self->wanted_outputs[position].bytes = bytes;
    return fail(TRUEFOLD_NEEDS_ROOM, "'%s' needs %lld bytes, not %zu", output->label,
                (long long)bytes, capacity);
}

/* The arenas are a stack. Those of later scopes hold nothing that is live, so they are dropped. */
static truefold_status reserve_arena(memory *self, word address, word bytes, word *end) {
    word *frame = self->frame;
    bool is_later = false;
    EACH(arena, program.arenas) {
        if (is_later) frame[arena->capacity] = -1;
        if (arena->address == address) {
            frame[address] = *end;
            frame[arena->capacity] = aligned(bytes);
            is_later = true;
        }
        if (frame[arena->capacity] >= 0) *end = frame[arena->address] + frame[arena->capacity];
    }
    if (*end <= self->limit) return TRUEFOLD_OK;
    self->wanted_limit = *end + (*end - self->fixed_end); /* twice, or a loop might ask each step */
    return fail(TRUEFOLD_NEEDS_ROOM, "the workspace is too small for this data");
}

static const word *instruction_at(word at) {
    return program.bytecode.items + at * INSTRUCTION_WORDS;
}

/* The run stopped at `*at`. If that was for memory, find it, and move `*at` to where it goes on.
 * Requests that follow each other are all heard, so that the caller learns of them together. */
truefold_status resume(memory *self, word *at) {
    word *frame = self->frame, end = self->fixed_end;
    truefold_status outcome = TRUEFOLD_OK;
    if (instruction_at(*at)[OPCODE] != RESERVE) return fail_at(frame, *at);
    for (const word *request; (request = instruction_at(*at))[OPCODE] == RESERVE; ++*at) {
        word bytes = frame[request[LEFT]];
        word position = request[TARGET] - ARGUMENTS - program.inputs.count;
        if (bytes > TOO_MANY_BYTES) return fail_at(frame, -1);
        truefold_status status = position < program.outputs.count
                                     ? reserve_output(self, position, bytes)
                                     : reserve_arena(self, request[TARGET], bytes, &end);
        if (status && status != TRUEFOLD_NEEDS_ROOM) return status;
        if (status) outcome = status;
    }
    return outcome ? outcome : require_all_apart(frame, end);
}
