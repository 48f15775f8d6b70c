"""The processor's features that decide which int8 and float16 kernels run, and so what they compute."""

from pathlib import Path

_TELLING = (
    *("avx2", "avx512bw", "avx512_vnni", "avx_vnni", "avx_vnni_int8", "amx_int8", "avx512_fp16"),
    *("asimddp", "i8mm", "asimdhp"),
)


def cpu_features() -> str:
    """Only Linux lists them in a file."""
    try:
        words = set(Path("/proc/cpuinfo").read_text(errors="replace").split())
    except OSError:
        return "unknown"
    return " ".join(feature for feature in _TELLING if feature in words) or "none"
