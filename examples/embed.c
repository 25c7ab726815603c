/* Runs an exported model on inputs of the given shapes, with every element 1.
 *
 *     truefold export model.onnx -o exported
 *     cc examples/embed.c -Iexported -Lexported -lmodel -Wl,-rpath,exported -o embed
 *     ./embed exported/model.weights 1x16 1x16 1x16
 */

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"

static truefold_tensor ones(const truefold_port *port, char *shape) {
    truefold_tensor tensor = {.bytes = port->element_bytes};
    for (char *size = strtok(shape, "x"); size && tensor.rank < TRUEFOLD_MAX_RANK;
         size = strtok(NULL, "x"))
        tensor.bytes *= tensor.shape[tensor.rank++] = atoll(size);
    tensor.data = calloc(tensor.bytes, 1);
    for (size_t at = 0; tensor.data && at < tensor.bytes / port->element_bytes; at++) {
        if (!strcmp(port->dtype, "float32")) ((float *)tensor.data)[at] = 1;
        else if (!strcmp(port->dtype, "float64")) ((double *)tensor.data)[at] = 1;
        else ((char *)tensor.data)[at * port->element_bytes] = 1; /* an integer's low byte */
    }
    return tensor;
}

static void print_sum(const truefold_port *port, const truefold_tensor *tensor) {
    double sum = 0;
    if (strcmp(port->dtype, "float32")) return;
    int64_t count = 1;
    for (int axis = 0; axis < tensor->rank; axis++) count *= tensor->shape[axis];
    for (int64_t at = 0; at < count; at++) sum += ((float *)tensor->data)[at];
    printf("%s sums to %.17g\n", port->name, sum);
}

int main(int argc, char **argv) {
    if (argc != 2 + MODEL_INPUTS) {
        fprintf(stderr, "usage: %s WEIGHTS, and then %d shape(s) such as 1x16\n", argv[0],
                MODEL_INPUTS);
        return 2;
    }
    truefold_tensor inputs[MODEL_INPUTS], outputs[MODEL_OUTPUTS] = {{0}};
    for (int at = 0; at < MODEL_INPUTS; at++) inputs[at] = ones(model_input(at), argv[2 + at]);

    truefold_model *model;
    size_t workspace_bytes;
    void *workspace = NULL;
    truefold_status status = model_open(argv[1], 0, &model);
    if (!status) status = model_measure(model, inputs, outputs, &workspace_bytes);
    /* If a size depends on data, a run may ask for more room than measuring could foresee. */
    for (int again = !status; again; again = status == TRUEFOLD_NEEDS_ROOM) {
        workspace = realloc(workspace, workspace_bytes);
        for (int at = 0; at < MODEL_OUTPUTS; at++)
            outputs[at].data = realloc(outputs[at].data, outputs[at].bytes);
        status = model_run_dynamic(model, inputs, outputs, workspace, &workspace_bytes);
    }
    if (status) fprintf(stderr, "error %d: %s\n", status, model_error());
    else
        for (int at = 0; at < MODEL_OUTPUTS; at++) print_sum(model_output(at), &outputs[at]);

    for (int at = 0; at < MODEL_INPUTS; at++) free(inputs[at].data);
    for (int at = 0; at < MODEL_OUTPUTS; at++) free(outputs[at].data);
    free(workspace);
    model_close(model);
    return status != TRUEFOLD_OK;
}
