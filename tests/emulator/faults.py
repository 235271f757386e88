class Fault(AssertionError):
    """Something that a GPU would hang on, trap on, or get wrong only sometimes."""
