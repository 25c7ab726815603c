/* The memory that a caller lends to a run: checking it, and sharing it out as sizes are bound. */

#include "program.h"

static truefold_status attach(word *frame, const value *it, const truefold_tensor *given) {
    word bytes = bytes_of(it, frame);
    if (given->bytes < (size_t)bytes)
        return fail(TRUEFOLD_BAD_SIZE, "'%s' needs %lld bytes, not %zu", it->label,
                    (long long)bytes, given->bytes);
    if (bytes && (!given->data || (word)given->data % it->port.element_bytes))
        return fail(TRUEFOLD_BAD_ARGUMENT, "the data of '%s' is null or misaligned", it->label);
    frame[it->address] = (word)given->data;
    return TRUEFOLD_OK;
}

static bool overlaps(const word *frame, const value *it, word start, word bytes) {
    word own = bytes_of(it, frame);
    return own && bytes && frame[it->address] < start + bytes && start < frame[it->address] + own;
}

/* Memory that a run writes, for `writer` or else as its workspace, must have no other use. */
static truefold_status require_apart(const word *frame, const value *writer, word start,
                                     word bytes) {
    const value *other = NULL;
    EACH(it, program.inputs)
        if (&it->value != writer && overlaps(frame, &it->value, start, bytes)) other = &it->value;
    EACH(it, program.outputs)
        if (it != writer && overlaps(frame, it, start, bytes)) other = it;
    if (!other) return TRUEFOLD_OK;
    return fail(TRUEFOLD_BAD_ARGUMENT, "'%s' overlaps '%s', which is written to", other->label,
                writer ? writer->label : "workspace");
}

static truefold_status require_all_apart(const word *frame, word end) {
    CHECK(require_apart(frame, NULL, (word)frame, end - (word)frame));
    EACH(it, program.outputs)
        CHECK(require_apart(frame, it, frame[it->address], bytes_of(it, frame)));
    return TRUEFOLD_OK;
}

truefold_status attach_all(const memory *self, const truefold_tensor *inputs) {
    word *frame = self->frame;
    const truefold_tensor *outputs = self->outputs;
    EACH(it, program.inputs)
        if (!is_state(it)) CHECK(attach(frame, &it->value, &inputs[it->passed_at]));
    EACH(it, program.outputs) CHECK(attach(frame, it, outputs++));
    CHECK(require_all_apart(frame, self->fixed_end));
    EACH(it, program.updates) {
        const value *target = &program.inputs.items[it->input].value;
        CHECK(require_apart(frame, target, frame[target->address], bytes_of(target, frame)));
        if (it->is_in_place) frame[it->value.address] = frame[target->address];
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
    EACH(it, program.arenas) {
        if (is_later) frame[it->capacity] = -1;
        if (it->address == address) {
            frame[address] = *end;
            frame[it->capacity] = aligned(bytes);
            is_later = true;
        }
        if (frame[it->capacity] >= 0) *end = frame[it->address] + frame[it->capacity];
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
