"""Spells out Hopper's warpgroup products, whose instructions name every register of the result."""

from collections.abc import Iterable

from jaxops.ir.types import DType, spell


def definitions(dtype: DType, widths: Iterable[int]) -> str:
    """Those of `hardware::Wgmma`, for results with so many columns."""
    structs = "".join(_struct(spell(dtype), n) for n in sorted(set(widths)))
    return f"#ifdef __CUDA_ARCH_FEAT_SM90_ALL\nnamespace jaxops::hardware {{\n{structs}}}\n#endif"


def _struct(element: str, width: int) -> str:
    """After the operands come whether it adds, their two signs, and which are transposed."""
    n = width // 2
    registers = ",".join(f"%{i}" for i in range(n))
    sums = ",".join(f'"+f"(c[{i}])' for i in range(n))
    product = f"wgmma.mma_async.sync.aligned.m64n{width}k16.f32.{element}.{element} {{{registers}}}"
    return f"""\
template <> struct Wgmma<{element}, {width}> {{
  static JAXOPS_FN void multiply(f32 (&c)[{n}], u64 a, u64 b, int adds) {{
    asm volatile("{{ .reg .pred p; setp.ne.b32 p, %{n + 2}, 0; {product}, %{n}, %{n + 1}, p, 1, 1, 0, 0; }}"
      : {sums} : "l"(a), "l"(b), "r"(adds));
  }}
  static JAXOPS_FN void accumulate(f32 (&c)[{n}], const u32* a, u64 b) {{
    asm volatile("{product}, {{%{n},%{n + 1},%{n + 2},%{n + 3}}}, %{n + 4}, 1, 1, 1, 1;"
      : {sums} : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
  }}
}};
"""  # noqa: E501
