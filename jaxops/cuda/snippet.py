"""A user's CUDA source: what can be read from it, and how it stands in a kernel's."""

import functools
import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

_SPLICE = r"\\\r?\n"
# A number is matched too, since a quote between its digits opens no literal.
_COMMENT_OR_LITERAL = (
    r"//.*|/\*[\s\S]*?\*/|\b\d(?:'?\w|\.)*"
    r"""|\b(?:u8|[uUL])?R"([^\s()\\]*)\([\s\S]*?\)\1"|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])+'"""
)
_HASH = r"(?m)^[^\S\n]*(?:#|%:)[^\S\n]*"
_DIRECTIVE = _HASH + ".*"
_DECLARATOR = r"(?<![\w:])(\w+)\s*\((?:[^()]|\([^()]*\))*\)\s*(?:noexcept\s*)?(?:->[^;{}]*)?$"

# NVRTC has the functions of math.h, and none of its macros.
_MACROS = {
    "INFINITY": "::jaxops::infinity<float>()",
    "NAN": "::jaxops::not_a_number<float>()",
    "M_PI": "3.14159265358979323846",
    "M_E": "2.7182818284590452354",
}
_RESERVED = "__", "JAXOPS_"  # How the macros of CUDA and of our headers begin.
_REDEFINITION = 47  # The number of NVRTC's warning.


class _Definition(NamedTuple):
    name: str
    body: slice  # Of the code, between the braces.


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
        """What the preprocessor sees: continued lines are joined, and a comment is only space."""
        return _blanked(_COMMENT_OR_LITERAL, re.sub(_SPLICE, "", self.source))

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
        own = self._macros("define")
        lent = [name for name in _MACROS if name not in own]
        before = [f"#ifndef {name}\n#define {name} {_MACROS[name]}\n#endif" for name in lent]
        after = [f"#undef {name}" for name in [*own, *lent] if not name.startswith(_RESERVED)]
        for opening, closing in self._guards():
            before, after = [*before, opening], [closing, *after]
        declarations, source = self._without_hiding()
        start = f'namespace {self.namespace} {{\n#line 1 "{self.name}"'
        return "\n".join(
            [*before, *declarations, start, source, '\n#line 1 "jaxops.cu"\n}', *after]
        )

    def _macros(self, directive: str) -> list[str]:
        return list(dict.fromkeys(re.findall(rf"{_HASH}{directive}[^\S\n]+([\w$]+)", self._code)))

    def _guards(self) -> Iterator[tuple[str, str]]:
        """Lines for before and after the source, so that the rest of the kernel is as without it.

        NVRTC cannot save a macro and restore it. So a source may supply a reserved one that is
        missing, but to change or remove one that is there is an error.
        """
        reserved = [name for name in self._macros("define") if name.startswith(_RESERVED)]
        if reserved or re.search(r"\b(?:pragma|_Pragma)\b(?!\W*unroll)", self._code):
            yield "#pragma nv_diagnostic push", "#pragma nv_diagnostic pop"
            yield "", "#pragma pack()"
        for name in reserved:
            had = f"{self.namespace}_had{name}"
            yield (
                f"#ifdef {name}\n#define {had}\n#pragma nv_diag_error {_REDEFINITION}\n#endif",
                f"#ifndef {had}\n#undef {name}\n#endif",
            )
        for name in (name for name in self._macros("undef") if name.startswith(_RESERVED)):
            yield f"#ifdef {name}\n#error The kernel needs {name}: do not undefine it.\n#endif", ""

    def _without_hiding(self) -> tuple[list[str], str]:
        """A function with the name of one of CUDA's would hide that, and call itself for ever.

        So its body sees both, as it would outside a namespace, and C++ prefers what is no template.
        The declarations are for where CUDA has none.
        """
        declarations, source = [], self.source
        places = [each.start() for each in re.finditer(rf"(?s){_SPLICE}|(.)", source) if each[1]]
        for name, body in reversed(self._definitions):
            if re.search(rf"(?<![\w:.]){name}\s*\(", self._code[body]):
                declarations.append(f"__device__ void {name}(struct {self.namespace}_tag*);")
                both = f" using ::{name}; using ::{self.namespace}::{name};"
                source = source[: places[body.start]] + both + source[places[body.start] :]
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
