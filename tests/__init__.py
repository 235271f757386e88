import os

os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")  # scalar C++ compiles in half the time
