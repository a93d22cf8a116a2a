"""A user's CUDA source: what can be read from it, and how it stands in a kernel's."""

import functools
import hashlib
import re
from dataclasses import dataclass

_COMMENT_OR_LITERAL = r"""//(?:\\\n|.)*|/\*[\s\S]*?\*/|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])'"""
_DIRECTIVE = r"(?m)^[ \t]*#(?:\\\n|.)*"

# NVRTC has the functions of math.h, and none of its macros.
_MACROS = {
    "INFINITY": "::jaxops::infinity<float>()",
    "NAN": "::jaxops::not_a_number<float>()",
    "M_PI": "3.14159265358979323846",
    "M_E": "2.7182818284590452354",
}


@dataclass(frozen=True)
class Snippet:
    source: str
    name: str  # Of the function that it defines.

    @functools.cached_property
    def namespace(self) -> str:
        return f"user_{hashlib.sha256(f'{self.name} {self.source}'.encode()).hexdigest()[:16]}"

    @functools.cached_property
    def code(self) -> str:
        return re.sub(_COMMENT_OR_LITERAL, " ", self.source)

    @functools.cached_property
    def text(self) -> str:
        """Its helpers and its macros are its own, and the compiler counts its lines from 1."""
        own = re.findall(r"(?m)^[ \t]*#[ \t]*define[ \t]+(\w+)", self.code)
        lent = [name for name in _MACROS if name not in own]
        return "\n".join(
            [
                *(f"#ifndef {name}\n#define {name} {_MACROS[name]}\n#endif" for name in lent),
                f'namespace {self.namespace} {{\n#line 1 "{self.name}"',
                self.source,
                '\n#line 1 "jaxops.cu"\n}',
                *(f"#undef {name}" for name in dict.fromkeys([*own, *lent])),
            ]
        )

    @functools.cached_property
    def arities(self) -> set[int] | None:
        """How many arguments the function takes. None if only the compiler can tell."""
        outside = re.sub(_DIRECTIVE, "", self.code)
        while (emptied := re.sub(r"\{[^{}]*\}", ";", outside)) != outside:
            outside = emptied
        lists = re.findall(rf"\b{self.name}\s*\(([^)]*)\)", outside)
        if not lists or any(re.search(r"[(<=.;]", each) for each in lists):
            return None
        return {each.count(",") + 1 for each in lists}
