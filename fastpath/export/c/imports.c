/* Loading the C kernels of custom ops, each from its own file. The system's linker goes by names,
 * and would take any library or function of the same name that the process already has. */

#include "program.h"

#include <dlfcn.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

static const char *folder;

/* The library's path may be relative, so this comes before the working directory can change. */
__attribute__((constructor)) static void find_folder(void) {
    static char path[PATH_MAX];
    Dl_info self;
    if (dladdr(&program, &self) && realpath(self.dli_fname, path)) folder = dirname(path);
}

truefold_status load_imports(void) {
    EACH(import, program.imports) {
        if (!folder)
            return fail(TRUEFOLD_SYSTEM, "the folder that holds %s is gone", import->library);
        char path[2 * PATH_MAX];
        snprintf(path, sizeof path, "%s/%s", folder, import->library);
        void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
        void *function = library ? dlsym(library, import->symbol) : NULL;
        if (!function)
            return fail(TRUEFOLD_SYSTEM, "the C kernel %s cannot be loaded: %s", import->symbol,
                        dlerror());
        *import->pointer = function;
    }
    return TRUEFOLD_OK;
}
