"""The one list of C++ components and flags.

Constants only: tools/compiler.py runs this file as Python to build without Bazel.
"""

# Directory -> settings. A component's sources are the *.cc and *.h below its directory.
#   deps:     other components
#   headers:  packages that find_headers.py knows; dependents see them too
#   copts:    flags for this component's own sources
#   linkopts: flags for whatever links it
COMPONENTS = {
    "plugin/copy": {
        "deps": ["plugin/dlpack"],
    },
    "plugin/dlpack": {
        "headers": ["dlpack"],
    },
    "plugin/pjrt": {
        "deps": ["plugin/copy", "plugin/dlpack", "plugin/streams"],
        "linkopts": ["-ldl"],
    },
    "plugin/python": {
        "copts": [
            # nanobind's split mode, which gives one abi3 module for Python 3.11 and later.
            "-DPy_LIMITED_API=0x030B0000",
            "-DNB_BACKEND_MODULE=nanobind_backend",
            "-DNB_BACKEND_PYPI=nanobind-backend",
            # Keeps our types apart from jaxlib's, which also uses nanobind.
            "-DNB_DOMAIN=xla_bridge",
            "-DNDEBUG",
            # Python's object model casts between unrelated structs.
            "-fno-strict-aliasing",
        ],
        "deps": ["plugin/copy", "plugin/dlpack", "plugin/pjrt", "plugin/streams"],
        "headers": ["nanobind", "python"],
    },
    "plugin/streams": {
        "deps": ["plugin/dlpack"],
        "linkopts": ["-ldl"],
    },
}

# With all that it depends on, this becomes xla_bridge/_core.abi3.so.
EXTENSION_COMPONENT = "plugin/python"

COPTS = [
    "-std=c++17",
    "-O3",
    "-Wall",
    "-Wextra",
    "-fPIC",
    "-fvisibility=hidden",
    "-fvisibility-inlines-hidden",
    "-ffunction-sections",
    "-fdata-sections",
    "-pthread",
]

LINKOPTS = [
    "-pthread",
    "-Wl,--gc-sections",
]
