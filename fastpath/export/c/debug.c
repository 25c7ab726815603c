/* The debug printer of refimpl/debugging, with the same variables, headings and saved files. */

#include "program.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

enum { OFF, SAVE, PRINT, NAMES, STOP_AT_NAN, LEVELS };

typedef struct {
    word *frame, *contents, launches_run, launches_saved;
    bool wants[LEVELS];
    char call[PATH_MAX];
    FILE *manifest;
    truefold_status status;
} watcher;

/* The next item of a list with commas, without the spaces around it. */
static bool next_item(const char **rest, const char **item, const char **end) {
    *item = *rest + strspn(*rest, ", \t");
    *end = *rest = *item + strcspn(*item, ",");
    while (*end > *item && isspace((unsigned char)(*end)[-1])) --*end;
    return *end > *item;
}

/* In any case, with * and ? as wildcards. */
static bool matches(const char *pattern, const char *end, const char *name) {
    const char *after_star = NULL, *retry = NULL;
    while (*name) {
        bool is_same =
            pattern < end && tolower((unsigned char)*pattern) == tolower((unsigned char)*name);
        if (pattern < end && *pattern == '*') after_star = ++pattern, retry = name;
        else if (is_same || (pattern < end && *pattern == '?')) pattern++, name++;
        else if (after_star) pattern = after_star, name = ++retry;
        else return false;
    }
    while (pattern < end && *pattern == '*') pattern++;
    return pattern == end;
}

static bool is_selected(const launch *launch) {
    const char *rest = getenv("TRUEFOLD_DEBUG_KERNELS"), *item, *end;
    bool has_filter = false;
    for (; rest && next_item(&rest, &item, &end); has_filter = true)
        if (matches(item, end, launch->name)) return true;
    return !has_filter;
}

static void read_levels(watcher *self) {
    static const char *const names[LEVELS] = {"off", "save", "print", "names", "nan"};
    const char *rest = getenv("TRUEFOLD_DEBUG");
    for (const char *item, *end; rest && next_item(&rest, &item, &end);) {
        int length = end - item, level = length == 1 && strchr("0123", *item) ? *item - '0' : -1;
        for (int at = 0; at < LEVELS; at++)
            if (!strncasecmp(item, names[at], length) && !names[at][length]) level = at;
        if (level >= 0) self->wants[level] = true;
        else
            self->status = fail(TRUEFOLD_BAD_ARGUMENT,
                                "TRUEFOLD_DEBUG: '%.*s' is not a debug level "
                                "(off, save, print, names and 0 to 3 are)",
                                length, item);
    }
}

static void fail_to_save(watcher *self) {
    self->status = fail(TRUEFOLD_SYSTEM, "%s: %s", self->call, strerror(errno));
}

/* Of all threads and processes, only one can make a given folder. */
static void open_manifest(watcher *self) {
    const char *folder = getenv("TRUEFOLD_DEBUG_FOLDER");
    char *call = self->call, path[PATH_MAX + 32];
    for (int number = 0;; number++) {
        snprintf(call, PATH_MAX, "%s/call-%04d", folder && *folder ? folder : "truefold-debug",
                 number);
        for (char *slash = call; !number && (slash = strchr(slash + 1, '/')); *slash = '/') {
            *slash = 0;
            mkdir(call, 0777);
        }
        if (!mkdir(call, 0777) || errno != EEXIST || strlen(call) == PATH_MAX - 1) break;
    }
    snprintf(path, sizeof path, "%s/manifest.json", call);
    if (!(self->manifest = fopen(path, "wx"))) fail_to_save(self);
}

static void write_string(FILE *file, const char *before, const char *text) {
    fprintf(file, "%s\"", before);
    for (; *text; text++) fprintf(file, strchr("\"\\", *text) ? "\\%c" : "%c", *text);
    fputc('"', file);
}

/* Print and save the array at this position of a list. */
static void show(watcher *self, const char *heading, const char *kernel_name, const char *prefix,
                 word position, const value *tensor) {
    if (self->wants[PRINT]) {
        flockfile(stdout);
        printf("truefold: %s - %s%s%s\n", heading, kernel_name, *kernel_name ? " - " : "",
               tensor->label);
        print_array(tensor, self->frame);
        fflush(stdout);
        funlockfile(stdout);
    }
    if (!self->manifest) return;
    char path[PATH_MAX + 64];
    snprintf(path, sizeof path, "%s/%s%" PRId64 ".npy", self->call, prefix, position);
    if (!save_array(tensor, self->frame, path)) fail_to_save(self);
    write_string(self->manifest, position ? ", {\"name\": " : "{\"name\": ", tensor->label);
    write_string(self->manifest, ", \"file\": ", strrchr(path, '/') + 1);
    fprintf(self->manifest, ", \"dtype\": \"%s\", \"shape\": [", tensor->port.dtype);
    for (word axis = 0; axis < tensor->port.rank; axis++)
        fprintf(self->manifest, "%s%" PRId64, axis ? ", " : "", size_of(tensor, self->frame, axis));
    fputs("]}", self->manifest);
}

static void record(watcher *self, const char *json) {
    if (self->manifest) fputs(json, self->manifest);
}

static void show_call(watcher *self) {
    record(self, "{\"version\": 1, \"inputs\": [");
    EACH(input, program.inputs) {
        value shown = input->value;
        if (shown.port.element_bytes == 1 && !strstr("bool uint8", shown.port.dtype))
            shown.port.dtype = "uint8"; /* kernels know the narrow dtypes only as bytes */
        show(self, "model_inputs", "", "input", input - program.inputs.items, &shown);
    }
    record(self, "],\n\"sizes\": {");
    EACH(size, program.sizes) {
        if (self->frame[size->at] < 0) continue; /* it depends on data */
        if (self->wants[PRINT])
            printf("truefold: model_inputs - %s\nValue:  %" PRId64 "\n", size->name,
                   self->frame[size->at]);
        if (!self->manifest) continue;
        write_string(self->manifest, size == program.sizes.items ? "" : ", ", size->name);
        fprintf(self->manifest, ": %" PRId64, self->frame[size->at]);
    }
    record(self, "},\n\"launches\": [");
}

static void show_arguments(watcher *self, const launch *launch, bool are_outputs) {
    const char *phase = are_outputs ? "after_launch" : "before_launch";
    const value *arguments = launch->arguments + (are_outputs ? launch->input_count : 0);
    char prefix[32];
    snprintf(prefix, sizeof prefix, "%06" PRId64 "-%s", self->launches_run,
             are_outputs ? "out" : "in");
    if (self->wants[NAMES]) {
        printf("[ %s: %s ]\n", phase, launch->name);
        fflush(stdout); /* even if it then crashes */
    }
    for (word at = 0; at < (are_outputs ? launch->output_count : launch->input_count); at++) {
        show(self, phase, launch->name, prefix, at, &arguments[at]);
        if (are_outputs && self->wants[STOP_AT_NAN] && has_nan(&arguments[at], self->frame))
            self->status = fail(TRUEFOLD_NAN, "launch %" PRId64 ", %s, gave NaN in %s",
                                self->launches_run, launch->name, arguments[at].label);
    }
}

/* A result that is filled over several launches would show what its memory held for another. */
static void clear_new_outputs(watcher *self, const launch *launch) {
    for (word at = 0; at < launch->output_count; at++) {
        const value *output = &launch->arguments[launch->input_count + at];
        if (output->buffer && self->contents[output->address] != output->buffer) {
            self->contents[output->address] = output->buffer;
            memset((void *)self->frame[output->address], 0, bytes_of(output, self->frame));
        }
    }
}

static word step_launch(watcher *self, const launch *launch, word *pool) {
    clear_new_outputs(self, launch);
    if (!is_selected(launch)) return program.run(self->frame, launch->at, 0, pool);
    if (self->manifest) {
        write_string(self->manifest,
                     self->launches_saved++ ? ",\n{\"kernel\": " : "{\"kernel\": ", launch->name);
        fprintf(self->manifest, ", \"number\": %" PRId64 ", \"sources\": %s, \"inputs\": [",
                self->launches_run, launch->sources_json);
    }
    show_arguments(self, launch, false);
    word next = program.run(self->frame, launch->at, 0, pool);
    record(self, "], \"outputs\": [");
    if (next >= 0) show_arguments(self, launch, true);
    record(self, "]}");
    return next;
}

static int by_instruction(const void *at, const void *item) {
    return *(const word *)at - ((const launch *)item)->at;
}

bool is_watched(void) {
    if (!getenv("TRUEFOLD_DEBUG")) return false;
    watcher self = {0};
    read_levels(&self);
    for (int level = SAVE; level < LEVELS; level++)
        if (self.wants[level]) return true;
    return self.status; /* which `run_watched` will report */
}

truefold_status run_watched(memory *lent, word *pool) {
    word *frame = lent->frame;
    watcher self = {.frame = frame, .contents = calloc(program.frame.count, sizeof(word))};
    if (!self.contents) return fail(TRUEFOLD_SYSTEM, "out of memory");
    read_levels(&self);
    if (!self.status && self.wants[SAVE]) open_manifest(&self);
    if (!self.status) show_call(&self);
    for (word at = frame[FIRST_STEP]; at > 0 && !self.status;) {
        const launch *found = bsearch(&at, program.launches.items, program.launches.count,
                                      sizeof *found, by_instruction);
        at = found ? step_launch(&self, found, pool) : program.run(frame, at, 0, pool);
        self.launches_run += found != NULL;
        if (at >= 0) continue;
        at = ~at;
        self.status = resume(lent, &at);
    }
    record(&self, "]}\n");
    if (self.manifest && fclose(self.manifest)) fail_to_save(&self);
    fflush(stdout);
    free(self.contents);
    return self.status;
}
