"""The versions of jaxlib on which we use what it does not promise, such as the kernel tag."""

import jaxlib

# To add one, list it here and run all tests on it: `tests/xla/test_kernel.py` has the hard cases.
TESTED_VERSIONS = frozenset({"0.10.2", "0.11.2", "0.12.1", "0.12.2"})


def is_tested() -> bool:
    return jaxlib.__version__ in TESTED_VERSIONS
