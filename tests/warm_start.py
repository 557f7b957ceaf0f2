"""What the process that `forked` forks from has loaded. Libraries that read variables on import are left out."""

import gc
import pkgutil
from importlib import import_module

import enginecompare

for module in pkgutil.walk_packages(enginecompare.__path__, "enginecompare."):
    if not module.name.endswith(("__main__", "compare_answers", "run_hidden_tests")):
        import_module(module.name)
for library in (
    "docker",
    "forked",
    "jsonschema",
    "matplotlib.backends.backend_svg",
    "ml_dtypes",
    "scipy.special",
    "tokenizers",
):
    import_module(library)

for check in import_module("enginecompare.blocks.precision.known_answers").CHECKS:  # loads every compiled kernel
    check.failure()
gc.freeze()
