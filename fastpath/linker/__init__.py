"""From a plan and the code of its kernels to an image that the runtime can run."""
