"""Builds an sdist, and from that the manylinux wheel."""

import hashlib
import os
import platform
import shlex
import shutil
import tarfile
from pathlib import Path

from tools import environments
from tools.process import Word, locked, output_of, run, say


def build_sdist(tree: Path) -> Path:
    """Returns an sdist of `tree`, which it leaves in dist/ there."""
    run(environments.python("build"), "-I", "-m", "build", "--sdist", cwd=tree, quiet=True)
    (sdist,) = tree.glob("dist/*.tar.gz")
    return sdist


def _digest(sdist: Path) -> str:
    """Two sdists of the same files differ in their times, so this reads names and contents."""
    digest = hashlib.sha256()
    with tarfile.open(sdist) as archive:
        for name in sorted(archive.getnames()):
            if file := archive.extractfile(name):
                digest.update(os.fsencode(name) + hashlib.sha256(file.read()).digest())
    return digest.hexdigest()


def _portable_cxx(directory: Path) -> str:
    """Returns a CXX whose output needs no newer library than the wheel's tag allows."""
    compiler = environments.prefix("manylinux") / "bin/g++"
    # conda-forge's specs would give the extension a run path on this machine. GCC's own do not.
    specs = directory / "specs"
    specs.write_text(f"{output_of(compiler, '-dumpspecs')}\n\n")
    # What the old libstdc++ lacks, such as std::pmr, is linked in and hidden. The rest stays
    # shared, since exceptions pass between the extension and nanobind's backend.
    old = environments.prefix("manylinux-libstdcxx") / "lib/libstdc++.so.6"
    flags = [f"-specs={specs}", f"-Wl,{old}", "-static-libstdc++", "-Wl,--exclude-libs,ALL"]
    return shlex.join([str(compiler), *flags])


def _build(sdist: Path, directory: Path) -> None:
    programs = environments.prefix("manylinux") / "bin"
    variables: dict[str, Word] = {
        "XLA_BRIDGE_BUILD": "compiler",
        "CXX": _portable_cxx(directory),
        "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}",  # auditwheel runs patchelf.
    }
    pip = (programs / "python", "-I", "-m", "pip")
    run(*pip, "wheel", "--no-deps", sdist, env=variables, cwd=directory, quiet=True)
    (untagged,) = directory.glob("*.whl")
    # auditwheel refuses a wheel that needs more than this tag promises.
    tag = f"manylinux_{environments.GLIBC.replace('.', '_')}_{platform.machine()}"
    repair = ("repair", "--strip", "--only-plat", f"--plat={tag}", "--wheel-dir=audited", untagged)
    run(programs / "auditwheel", *repair, env=variables, cwd=directory, quiet=True)


def build_manylinux(sdist: Path) -> Path:
    """Returns the wheel of `sdist`, which it leaves beside it.

    The last one is kept, so that ./dev package and the matrix compile it once between them.
    """
    directory = environments.checkout_cache() / "wheel"
    stamp, wanted = directory / "sdist.stamp", _digest(sdist)
    with locked(directory):
        if not stamp.exists() or stamp.read_text() != wanted:
            say("Building the manylinux wheel")
            shutil.rmtree(directory, ignore_errors=True)
            directory.mkdir()
            _build(sdist, directory)
            stamp.write_text(wanted)
        (wheel,) = directory.glob("audited/*-cp311-abi3-manylinux*.whl")
        return Path(shutil.copy(wheel, sdist.parent))
