"""Turns an entry of config.bzl into a target."""

load(":config.bzl", "COMPONENTS")
load(":rules.bzl", "cxx_library")

def component(name):
    """Declares the library of the calling package, as COMPONENTS describes it.

    Args:
      name: the last part of the package's path.
    """
    settings = COMPONENTS[native.package_name()]
    components = ["//" + directory for directory in settings.get("deps", [])]
    packages = ["@xla_bridge_%s//:headers" % package for package in settings.get("headers", [])]
    cxx_library(
        name = name,
        srcs = native.glob(["**/*.cc"]),
        hdrs = native.glob(["**/*.h"], allow_empty = True),
        copts = settings.get("copts", []),
        linkopts = settings.get("linkopts", []),
        deps = components + packages,
        visibility = ["//visibility:public"],
    )
