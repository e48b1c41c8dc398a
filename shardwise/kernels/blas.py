"""What this rank's BLAS is, for the fused loops that beat only some."""

from functools import cache


@cache
def _libraries() -> frozenset[tuple[str | None, int]]:
    """The architecture and thread count of each."""
    from threadpoolctl import threadpool_info

    found = (library for library in threadpool_info() if library["user_api"] == "blas")
    return frozenset((library.get("architecture"), library["num_threads"]) for library in found)


@cache
def has_one_thread() -> bool:
    return {threads for _, threads in _libraries()} == {1}


@cache
def has_narrow_blas() -> bool:
    """One thread of OpenBLAS's AVX2 kernels."""
    return _libraries() in ({("Haswell", 1)}, {("Zen", 1)})


@cache
def has_wide_blas() -> bool:
    """One thread of OpenBLAS's AVX-512 kernels for Skylake. Its later targets have not been measured."""
    return _libraries() == {("SkylakeX", 1)}
