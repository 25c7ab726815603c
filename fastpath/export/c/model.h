/* The interface of a model that truefold exported. */

#ifndef MODEL_EXPORT_H
#define MODEL_EXPORT_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* @PORTS@ */

#ifndef TRUEFOLD_TYPES /* which all exported models share */
#define TRUEFOLD_TYPES
#define TRUEFOLD_MAX_RANK 32

typedef enum {
    TRUEFOLD_OK,
    TRUEFOLD_BAD_ARGUMENT, /* a null, misaligned or overlapping pointer, or a bad debug level */
    TRUEFOLD_BAD_SIZE,     /* a shape that the model does not take, or too few bytes */
    TRUEFOLD_BAD_INDEX,
    TRUEFOLD_BAD_WEIGHTS,
    TRUEFOLD_BAD_CPU,
    TRUEFOLD_KERNEL_FAILED, /* the kernel of a custom op gave a status other than 0 */
    TRUEFOLD_NAN,           /* the debug printer was told to stop at one */
    TRUEFOLD_SYSTEM,        /* no memory was left, or a file could not be written */
    TRUEFOLD_NEEDS_ROOM,    /* the data needs a larger output or workspace */
} truefold_status;

/* Elements in row-major order, aligned to their size. */
typedef struct {
    void *data;
    size_t bytes;
    int64_t rank;
    int64_t shape[TRUEFOLD_MAX_RANK];
} truefold_tensor;

/* An input or an output. */
typedef struct {
    const char *name;  /* in UTF-8 */
    const char *dtype; /* as NumPy names it: "float32" */
    const char *type;  /* with the shape: "f32[batch, 384]" */
    int64_t element_bytes;
    int64_t rank;
    int64_t is_written; /* whether a run changes this input */
} truefold_port;

typedef struct truefold_model truefold_model;
#endif

/* By position, or NULL past the last. */
const truefold_port *model_input(int position);
const truefold_port *model_output(int position);

/* Check the CPU, check and map the weights, and start the threads: 0 is one for each usable CPU. */
truefold_status model_open(const char *weights_path, int threads, truefold_model **opened);
void model_close(truefold_model *self);

/* From the shapes of the inputs: set the rank, shape and bytes of each output, and say how large
 * a workspace a run needs. A size that depends on data is -1, and no bytes are counted for it. */
truefold_status model_measure(truefold_model *self, const truefold_tensor *inputs,
                              truefold_tensor *outputs, size_t *workspace_bytes);

/* Fill the data of the outputs, allocating nothing. Threads may call this at once, each with its
 * own workspace. A run that fails leaves the state and the inputs as they were. */
truefold_status model_run(truefold_model *self, const truefold_tensor *inputs,
                          const truefold_tensor *outputs, void *workspace, size_t workspace_bytes);

/* `model_run`, for a model whose sizes may depend on data. The bytes of each output are its
 * capacity, and a run that succeeds sets its actual shape. One that gives TRUEFOLD_NEEDS_ROOM has
 * raised the bytes of outputs, or `*workspace_bytes`: allocate that much, and call again. */
truefold_status model_run_dynamic(truefold_model *self, const truefold_tensor *inputs,
                                  truefold_tensor *outputs, void *workspace,
                                  size_t *workspace_bytes);

/* Go back to the initial state. */
void model_reset(truefold_model *self);

/* Why this thread's last failed call failed. */
const char *model_error(void);

#ifdef __cplusplus
}
#endif
#endif
