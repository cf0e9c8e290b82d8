"""Small C++ rules that call the machine's compiler.

The native cc_* rules need rule sets that Bazel would download. These speak CcInfo, so a
cc_library elsewhere can depend on them, and they honour --copt and --linkopt.
"""

load("@xla_bridge_compiler//:commands.bzl", "AR", "CXX")
load(":config.bzl", "COPTS", "LINKOPTS")

def _run(ctx, command, args, inputs, output, mnemonic):
    ctx.actions.run(
        executable = command[0],
        arguments = command[1:] + [args],
        inputs = inputs,
        outputs = [output],
        mnemonic = mnemonic,
        use_default_shell_env = True,
    )

def _with_deps(ctx, own):
    return cc_common.merge_cc_infos(
        direct_cc_infos = [own],
        cc_infos = [dep[CcInfo] for dep in ctx.attr.deps],
    )

def _own_headers(ctx):
    return cc_common.create_compilation_context(
        headers = depset(ctx.files.hdrs),
        quote_includes = depset([ctx.label.workspace_root or "."]),
    )

def _compile(ctx):
    """Returns one object file per source, each from its own action."""
    context = _with_deps(ctx, CcInfo(compilation_context = _own_headers(ctx))).compilation_context
    objects = []
    for source in ctx.files.srcs:
        output = ctx.actions.declare_file("_objs/%s/%s.o" % (ctx.label.name, source.basename))
        args = ctx.actions.args()
        args.add_all(COPTS + ctx.attr.copts + ctx.fragments.cpp.copts)
        args.add_all(context.quote_includes, before_each = "-iquote")
        args.add_all(context.system_includes, before_each = "-isystem")
        args.add_all(["-c", source, "-o", output])
        _run(ctx, CXX, args, depset([source], transitive = [context.headers]), output, "CxxCompile")
        objects.append(output)
    return objects

def _link(ctx, flags):
    """Links the target's own sources with every object of its dependencies."""
    inputs = _with_deps(ctx, CcInfo()).linking_context.linker_inputs.to_list()
    archives = [library.pic_static_library for each in inputs for library in each.libraries]
    files = _compile(ctx) + archives
    output = ctx.actions.declare_file(ctx.label.name)
    args = ctx.actions.args()
    args.add_all(flags + ["-o", output])

    # Nothing refers to a module's entry point, so the linker would leave its object out.
    args.add_all(["-Wl,--whole-archive"] + files + ["-Wl,--no-whole-archive"])
    args.add_all([flag for each in inputs for flag in each.user_link_flags])
    args.add_all(LINKOPTS + ctx.attr.linkopts + ctx.fragments.cpp.linkopts)
    _run(ctx, CXX, args, files, output, "CxxLink")
    return output

def _library_impl(ctx):
    objects = _compile(ctx)
    archive = ctx.actions.declare_file("lib%s.a" % ctx.label.name)
    _run(ctx, AR, ctx.actions.args().add_all(["rcsD", archive] + objects), objects, archive, "CxxArchive")
    library = cc_common.create_library_to_link(actions = ctx.actions, pic_static_library = archive)
    linker_input = cc_common.create_linker_input(
        owner = ctx.label,
        libraries = depset([library]),
        user_link_flags = ["-pthread"] + ctx.attr.linkopts,
    )
    own = CcInfo(
        compilation_context = _own_headers(ctx),
        linking_context = cc_common.create_linking_context(linker_inputs = depset([linker_input])),
    )
    return [DefaultInfo(files = depset([archive])), _with_deps(ctx, own)]

def _shared_object_impl(ctx):
    return [DefaultInfo(files = depset([_link(ctx, ["-shared"])]))]

def _executable_impl(ctx):
    return [DefaultInfo(executable = _link(ctx, []), runfiles = ctx.runfiles(ctx.files.data))]

def _system_headers_impl(ctx):
    parts = [ctx.label.workspace_root, ctx.label.package, ctx.attr.directory]
    return [CcInfo(compilation_context = cc_common.create_compilation_context(
        headers = depset(ctx.files.hdrs),
        system_includes = depset(["/".join([part for part in parts if part])]),
    ))]

_ATTRS = {
    "copts": attr.string_list(),
    "deps": attr.label_list(providers = [CcInfo]),
    "hdrs": attr.label_list(allow_files = [".h"]),
    "linkopts": attr.string_list(),
    "srcs": attr.label_list(allow_files = [".cc"]),
}

cxx_library = rule(
    doc = "A static library of position-independent code.",
    implementation = _library_impl,
    attrs = _ATTRS,
    fragments = ["cpp"],
    provides = [CcInfo],
)

cxx_shared_object = rule(
    doc = "A shared object whose file name is the target's name.",
    implementation = _shared_object_impl,
    attrs = _ATTRS,
    fragments = ["cpp"],
)

cxx_binary = rule(
    doc = "A program.",
    implementation = _executable_impl,
    attrs = _ATTRS | {"data": attr.label_list(allow_files = True)},
    fragments = ["cpp"],
    executable = True,
)

cxx_test = rule(
    doc = "A program that exits with a non-zero status on failure.",
    implementation = _executable_impl,
    attrs = _ATTRS | {"data": attr.label_list(allow_files = True)},
    fragments = ["cpp"],
    test = True,
)

cxx_system_headers = rule(
    doc = "Third-party headers, included with angle brackets and free of warnings.",
    implementation = _system_headers_impl,
    attrs = {
        "directory": attr.string(mandatory = True),
        "hdrs": attr.label_list(allow_files = True),
    },
    provides = [CcInfo],
)
