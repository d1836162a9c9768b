"""Refusing a processor on which the installed llama.cpp would die of an illegal instruction."""

from echodraft.util.errors import EchodraftError

_AVX2_BUILD = "Build: 1avx2"  # scripts/dist.py gives this tag to the wheel that it builds for x86-64


def check_processor() -> None:
    try:
        from echodraft import _kernels
    except ImportError:  # our wheels have the kernels, so this is a build from source
        return
    if _kernels.instruction_sets() != ["scalar"]:
        return
    from importlib.metadata import distribution

    installed = distribution("llama-cpp-python")
    if _AVX2_BUILD in (installed.read_text("WHEEL") or ""):
        raise EchodraftError(
            "This processor lacks AVX2, which the ready-built llama.cpp needs. To compile one for it, run: pip install "
            f"--force-reinstall --no-deps --no-binary llama-cpp-python llama-cpp-python=={installed.version}"
        )
