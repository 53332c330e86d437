"""What each stand-in for a tensor can say of itself without computing any value."""

FACT_ATTRIBUTES = {
    *("shape", "dtype", "device", "ndim", "layout", "requires_grad", "grad_fn", "is_leaf"),
    *("is_cuda", "is_cpu", "is_meta", "is_nested", "is_sparse", "is_quantized"),
}
FACT_METHODS = {
    *("size", "dim", "numel", "__len__", "element_size", "get_device"),
    *("is_floating_point", "is_complex"),
}
FACTS = FACT_ATTRIBUTES | FACT_METHODS
