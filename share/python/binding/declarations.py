"""Derives cffi's declarations from libkv's headers. The compiler then checks them against the same."""

import graphlib
import re
from pathlib import Path

import cffi

COMMENT = re.compile(r"/\*.*?\*/|//[^\n]*", re.DOTALL)
FOR_CPLUSPLUS = re.compile(r"#ifdef __cplusplus.*?#endif", re.DOTALL)
INCLUDE = re.compile(r"#include <kv/(\w+\.h)>")
DIRECTIVE = re.compile(r"^#.*$", re.MULTILINE)
DEFINE = re.compile(r"#define (?P<name>\w+)(?:\((?P<parameters>[^)]*)\))?\s+(?P<value>\S.*)")

SOURCE = """
#include <kv/kv.h>
#include <stdlib.h>

#include "log.h"
"""

OUR_OWN = """
void free(void *);
void log_to_socket(void *, kv_log_level, const char *);
extern "Python" kv_status allgather_in_python(void *, const void *, size_t, void *);
"""


def _translate_directive(directive: re.Match[str]) -> str:
    define = DEFINE.match(directive[0])
    if not define:
        return ""
    name, parameters, value = define["name"], define["parameters"], define["value"].strip()
    if parameters is not None:  # all such macros make one layer number of others
        return f"uint32_t {name}({', '.join('uint32_t' for _ in parameters.split(','))});"
    return f"#define {name} {value if value.isdigit() else '...'}"


def _translate_header(text: str) -> str:
    text = FOR_CPLUSPLUS.sub("", COMMENT.sub(" ", text)).replace("\\\n", " ")
    return DIRECTIVE.sub(_translate_directive, text)


def write_extension(include_dir: Path, source: Path) -> None:
    headers = {path.name: path.read_text() for path in sorted((include_dir / "kv").glob("*.h"))}
    order = graphlib.TopologicalSorter({name: INCLUDE.findall(text) for name, text in headers.items()})
    builder = cffi.FFI()
    builder.cdef("".join(_translate_header(headers[name]) for name in order.static_order()) + OUR_OWN)
    builder.set_source("kvtools._libkv", SOURCE)
    builder.emit_c_code(str(source))
