"""The keys that an entry's `dispatch` may have, as PyTorch names them."""

#: Those whose kernel runs on dense CPU tensors, the most specific first.
CPU_KEYS = (
    "CPU",
    "CompositeExplicitAutogradNonFunctional",
    "CompositeExplicitAutograd",
    "CompositeImplicitAutograd",
)
_DEVICES = ("CPU", "CUDA", "HIP", "XLA", "MTIA", "MPS", "IPU", "XPU", "HPU", "VE", "Lazy", "Meta")
_PRIVATE_DEVICES = ("PrivateUse1", "PrivateUse2", "PrivateUse3")
_FUNCTIONALITIES = ("", "Quantized", "Sparse", "SparseCsr", "NestedTensor", "Autograd", "Autocast")

DISPATCH_KEYS = {
    *CPU_KEYS,
    *(prefix + device for prefix in _FUNCTIONALITIES for device in _DEVICES + _PRIVATE_DEVICES),
    *filter(None, _FUNCTIONALITIES),
    *("CompositeImplicitAutogradNestedTensor", "MkldnnCPU", "ZeroTensor"),
    *("FPGA", "MAIA", "Metal", "Vulkan"),
}
