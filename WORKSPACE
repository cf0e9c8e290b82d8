workspace(name = "xla_bridge")

load("//bazel:repositories.bzl", "xla_bridge_repositories")

xla_bridge_repositories()
