"""Repositories made from what is installed on the machine; none downloads anything.

  XLA_BRIDGE_PYTHON   the interpreter whose packages supply the headers (default: python3)
  XLA_BRIDGE_DOCTEST  the prefix that has doctest, for tests only (default: that interpreter's)
  CXX, AR             the compiler and the archiver (default: g++, ar)
"""

load(":config.bzl", "COMPONENTS")

_HEADERS_BUILD = """\
load("{rules}", "cxx_system_headers")

cxx_system_headers(
    name = "headers",
    hdrs = glob(["include/**/*.h"]),
    directory = "include",
    visibility = ["//visibility:public"],
)
"""

def _command(ctx, variable, default):
    words = [word for word in (ctx.getenv(variable) or default).split(" ") if word]
    program = words[0] if words[0].startswith("/") else ctx.which(words[0])
    if not program:
        fail("%s is not on PATH. Install it, or set %s." % (words[0], variable))
    return [str(program)] + words[1:]

def _compiler_impl(ctx):
    ctx.file("BUILD.bazel")
    ctx.file("commands.bzl", "CXX = %r\nAR = %r\n" % (
        _command(ctx, "CXX", "g++"),
        _command(ctx, "AR", "ar"),
    ))

_compiler = repository_rule(implementation = _compiler_impl, local = True)

def _headers_impl(ctx):
    python = ctx.getenv("XLA_BRIDGE_PYTHON") or "python3"
    script = ctx.path(Label(":find_headers.py"))
    ctx.watch(script)
    result = ctx.execute([python, script, ctx.attr.package])
    if result.return_code:
        fail(result.stderr + "Set XLA_BRIDGE_PYTHON to use another interpreter, or run ./dev bazel.")
    ctx.symlink(result.stdout.strip(), "include")
    ctx.file("BUILD.bazel", _HEADERS_BUILD.format(rules = Label(":rules.bzl")))

_headers = repository_rule(
    implementation = _headers_impl,
    attrs = {"package": attr.string(mandatory = True)},
    environ = ["XLA_BRIDGE_DOCTEST"],
    local = True,
)

def _cpu_plugin_impl(ctx):
    is_built = ctx.os.arch in ("amd64", "x86_64")
    ctx.file("plugin.bzl", "HAS_CPU_PLUGIN = %r\n" % is_built)
    if not is_built:
        ctx.file("BUILD.bazel")
        return
    python = ctx.getenv("XLA_BRIDGE_PYTHON") or "python3"
    result = ctx.execute([python, "-c", "import xla_plugins.xla_cpu_pjrt as p; print(*p.__path__)"])
    if result.return_code:
        fail("%s has no CPU PJRT plugin. Install xla-cpu-pjrt, or run ./dev bazel." % python)
    for name in ["include", "xla_cpu_pjrt.so"]:
        ctx.symlink(result.stdout.strip() + "/" + name, name)
    headers = _HEADERS_BUILD.format(rules = Label(":rules.bzl"))
    ctx.file("BUILD.bazel", headers + 'exports_files(["xla_cpu_pjrt.so"])\n')

# The real CPU plugin, which only tests fetch. It is empty where the package is not built.
_cpu_plugin = repository_rule(implementation = _cpu_plugin_impl, local = True)

# buildifier: disable=unnamed-macro
def xla_bridge_repositories():
    """Declares what the components need. A project that links them calls this in its WORKSPACE."""
    _compiler(name = "xla_bridge_compiler")
    _cpu_plugin(name = "xla_bridge_cpu_plugin")
    _headers(name = "xla_bridge_doctest", package = "doctest")
    for settings in COMPONENTS.values():
        for package in settings.get("headers", []):
            if not native.existing_rule("xla_bridge_" + package):
                _headers(name = "xla_bridge_" + package, package = package)
