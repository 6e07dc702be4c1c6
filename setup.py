"""The C extension. Everything else about the package is in pyproject.toml."""

from glob import glob

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

# Fusing a multiply and an add would change results from one processor to the next. Newer
# instructions are enabled a file at a time in the source, so no -march belongs here.
MSVC_FLAGS = ["/std:c11", "/O2", "/fp:precise"]
GNU_FLAGS = ["-std=c11", "-O3", "-ffp-contract=off", "-fno-trapping-math", "-fvisibility=hidden"]


class BuildExtension(build_ext):
    def build_extension(self, extension):
        compiler = self.compiler.compiler_type
        extension.extra_compile_args = MSVC_FLAGS if compiler == "msvc" else GNU_FLAGS
        if compiler == "unix":
            extension.extra_link_args = ["-pthread", "-lm"]
        super().build_extension(extension)


setup(
    ext_modules=[
        Extension(
            "llama_convert.native._core",
            sources=sorted(glob("native/src/*.c")),
            depends=sorted(glob("native/src/*.h")),
            define_macros=[("Py_LIMITED_API", "0x030B0000")],
            py_limited_api=True,
        )
    ],
    cmdclass={"build_ext": BuildExtension},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
