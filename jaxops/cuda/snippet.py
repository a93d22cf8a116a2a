"""A user's CUDA source: what can be read from it, and how it stands in a kernel's."""

import functools
import hashlib
import re
from dataclasses import dataclass
from typing import NamedTuple

_COMMENT_OR_LITERAL = r"""//(?:\\\n|.)*|/\*[\s\S]*?\*/|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])'"""
_DIRECTIVE = r"(?m)^[ \t]*#(?:\\\n|.)*"
_DECLARATOR = r"(?<![\w:])(\w+)\s*\((?:[^()]|\([^()]*\))*\)\s*(?:noexcept\s*)?(?:->[^;{}]*)?$"

# NVRTC has the functions of math.h, and none of its macros.
_MACROS = {
    "INFINITY": "::jaxops::infinity<float>()",
    "NAN": "::jaxops::not_a_number<float>()",
    "M_PI": "3.14159265358979323846",
    "M_E": "2.7182818284590452354",
}


class _Definition(NamedTuple):
    name: str
    body: slice  # Of the source, between the braces.


def _blanked(pattern: str, text: str) -> str:
    return re.sub(pattern, lambda match: " " * len(match[0]), text)


@dataclass(frozen=True)
class Snippet:
    source: str
    name: str  # Of the function that it defines.

    @functools.cached_property
    def namespace(self) -> str:
        return f"user_{hashlib.sha256(f'{self.name} {self.source}'.encode()).hexdigest()[:16]}"

    @functools.cached_property
    def _code(self) -> str:
        return _blanked(_COMMENT_OR_LITERAL, self.source)

    @functools.cached_property
    def _definitions(self) -> list[_Definition]:
        """The functions outside any braces."""
        code, found = _blanked(_DIRECTIVE, self._code), []
        depth = head = body = 0
        for brace in re.finditer(r"[{}]", code):
            depth += 1 if brace[0] == "{" else -1
            if brace[0] == "{" and depth == 1:
                body = brace.end()
            elif depth == 0:
                if declarator := re.search(_DECLARATOR, code[head : body - 1]):
                    found.append(_Definition(declarator[1], slice(body, brace.start())))
                head = brace.end()
        return found

    @functools.cached_property
    def might_define_it(self) -> bool:
        """Whether the name stands anywhere but in the body of a function."""
        places = (match.start() for match in re.finditer(rf"\b{self.name}\b", self._code))
        bodies = [range(body.start, body.stop) for _, body in self._definitions]
        return any(all(place not in body for body in bodies) for place in places)

    @functools.cached_property
    def text(self) -> str:
        """Its helpers and its macros are its own, and the compiler counts its lines from 1."""
        own = re.findall(r"(?m)^[ \t]*#[ \t]*define[ \t]+(\w+)", self._code)
        lent = [name for name in _MACROS if name not in own]
        declarations, source = self._without_hiding()
        return "\n".join(
            [
                *(f"#ifndef {name}\n#define {name} {_MACROS[name]}\n#endif" for name in lent),
                *declarations,
                f'namespace {self.namespace} {{\n#line 1 "{self.name}"',
                source,
                '\n#line 1 "jaxops.cu"\n}',
                *(f"#undef {name}" for name in dict.fromkeys([*own, *lent])),
            ]
        )

    def _without_hiding(self) -> tuple[list[str], str]:
        """A function with the name of one of CUDA's would hide that, and call itself for ever.

        So its body sees both, as it would outside a namespace, and C++ prefers what is no template.
        The declarations are for where CUDA has none.
        """
        declarations, source = [], self.source
        for name, body in reversed(self._definitions):
            if re.search(rf"(?<![\w:.]){name}\s*\(", self._code[body]):
                declarations.append(f"__device__ void {name}(struct {self.namespace}_tag*);")
                both = f" using ::{name}; using ::{self.namespace}::{name};"
                source = source[: body.start] + both + source[body.start :]
        return declarations, source

    @functools.cached_property
    def arities(self) -> set[int] | None:
        """How many arguments the function takes. None if only the compiler can tell."""
        outside = re.sub(_DIRECTIVE, "", self._code)
        while (emptied := re.sub(r"\{[^{}]*\}", ";", outside)) != outside:
            outside = emptied
        lists = re.findall(rf"\b{self.name}\s*\(([^)]*)\)", outside)
        if not lists or any(re.search(r"[(<=.;]", each) for each in lists):
            return None
        return {each.count(",") + 1 for each in lists}
