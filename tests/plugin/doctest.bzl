"""Declares a C++ test whose cases doctest finds and runs."""

load("//bazel:rules.bzl", "cxx_test")

# Optimizing a test takes longer than running it. The code under test keeps its own flags.
TEST_COPTS = [
    "-O0",
    "-DDOCTEST_CONFIG_SUPER_FAST_ASSERTS",
    # doctest's handlers would replace the sanitizers' reports of a crash.
    "-DDOCTEST_CONFIG_NO_POSIX_SIGNALS",
]

def doctest(name, deps, **kwargs):
    """Builds NAME.cc, which has TEST_CASEs and no main.

    Args:
      name: the source's name, without its extension.
      deps: the libraries under test.
      **kwargs: other attributes of cxx_test.
    """
    cxx_test(
        name = name,
        size = "small",
        srcs = [name + ".cc"],
        copts = TEST_COPTS,
        deps = deps + ["//tests/plugin:doctest_main"],
        **kwargs
    )
