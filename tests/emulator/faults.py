import tvm_ffi


@tvm_ffi.register_error  # so that it keeps its class on the way out of a plan's launcher
class Fault(AssertionError):
    """Something that a GPU would hang on, trap on, or get wrong only sometimes."""
