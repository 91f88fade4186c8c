import importlib.util
import os
import shutil

os.environ.setdefault("MPLBACKEND", "agg")

# With the CUDA plugin installed only to compile, JAX must not look for a GPU.
if importlib.util.find_spec("jax_cuda13_plugin") and not shutil.which("nvidia-smi"):
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
