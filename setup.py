"""The packages and the C extension. Everything else about the package is in pyproject.toml."""

import os
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from glob import glob

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

# These sit at the top level but install under one namespace, because a top-level `loader` or
# `convert` would collide with users' own scripts.
FOLDERS = ["convert", "runtime", "loader", "models", "format", "native"]

# Fusing a multiply and an add would change results from one processor to the next. Newer
# instructions are enabled a file at a time in the source, so no -march belongs here.
MSVC_FLAGS = ["/std:c11", "/O2", "/fp:precise"]
GNU_FLAGS = ["-std=c11", "-O3", "-ffp-contract=off", "-fno-trapping-math", "-fvisibility=hidden"]

# One wheel serves Python 3.11 and every later one, but free-threaded builds have no limited API.
LIMITED_API = not sysconfig.get_config_var("Py_GIL_DISABLED")

MAX_COMPILERS = 8  # at once; each takes up to 300 MB


def usable_cores():
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def in_parallel(compile_files, workers):
    """Return each file its own call, since setuptools compiles an extension's files one by one."""

    def compile_all(sources, **options):
        def compile_one(source):
            return compile_files([source], **options)

        # The first call runs alone, because it is the one that finds and sets up MSVC.
        objects = compile_one(sources[0])
        with ThreadPoolExecutor(workers) as pool:
            return objects + [name for [name] in pool.map(compile_one, sources[1:])]

    return compile_all


class BuildExtension(build_ext):
    def build_extension(self, extension):
        compiler = self.compiler.compiler_type
        flags = MSVC_FLAGS if compiler == "msvc" else GNU_FLAGS
        # Python's own flags ask for debug information, which nearly doubles the kernels' compile
        # time. It is kept with --debug, or with -g in CFLAGS.
        debug = self.debug or any(flag[:2] == "-g" for flag in os.environ.get("CFLAGS", "").split())
        if compiler != "msvc" and not debug:
            flags = [*flags, "-g0"]
        extension.extra_compile_args = flags
        if compiler == "unix":
            extension.extra_link_args = ["-pthread", "-lm"]
        workers = self.parallel or min(usable_cores(), MAX_COMPILERS)
        self.compiler.compile = in_parallel(self.compiler.compile, workers)
        super().build_extension(extension)


setup(
    packages=[
        f"llama_convert.{package}"
        for package in find_packages(include=[*FOLDERS, *(f"{folder}.*" for folder in FOLDERS)])
    ],
    package_dir={f"llama_convert.{folder}": folder for folder in FOLDERS},
    ext_modules=[
        Extension(
            "llama_convert.native._core",
            sources=sorted(glob("native/src/**/*.c", recursive=True)),
            depends=sorted(glob("native/src/**/*.h", recursive=True)),
            define_macros=[("Py_LIMITED_API", "0x030B0000")] if LIMITED_API else [],
            py_limited_api=LIMITED_API,
        )
    ],
    cmdclass={"build_ext": BuildExtension},
    options={"bdist_wheel": {"py_limited_api": "cp311"} if LIMITED_API else {}},
)
