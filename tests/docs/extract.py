"""Usage: extract.py OUTPUT PAGE...

Writes the C++ blocks of the pages as one source file. Each page has a namespace. Its blocks that
start with a type, a function or an include stand there; the others become, in order, the body of
one function, so that a block can use what an earlier one made.
"""

import re
import sys
from pathlib import Path

DECLARES = re.compile(r"(//.*\n)*(#include|struct |class |template |void |int main)")
INCLUDES = {"#include <yoke/yoke.hpp>", "#include <fstream>", "#include <iostream>"}


def read_page(page: Path) -> tuple[set[str], str]:
    """Returns the include lines of a page's blocks, and the rest of their code."""
    text = page.read_text()
    includes: set[str] = set()
    declarations: list[str] = []
    statements: list[str] = []
    for block in re.finditer(r"^```cpp\n(.*?)^```", text, re.M | re.S):
        code, line = block[1], text.count("\n", 0, block.start(1)) + 1
        includes.update(re.findall(r"^#include <.*>", code, re.M))
        plain = f'#line {line} "{page}"\n' + re.sub(r"^#include .*", "", code, flags=re.M)
        plain = plain.replace("int main()", "void program()")
        (declarations if DECLARES.match(code) else statements).append(plain)
    return includes, "".join([*declarations, "void body() {\n", *statements, "}\n"])


def main(output: Path, pages: list[Path]) -> None:
    includes, namespaces = set(INCLUDES), []
    for number, page in enumerate(pages):
        page_includes, code = read_page(page)
        includes |= page_includes
        namespaces.append(f"namespace page{number} {{\n{code}}}\n")
    output.write_text("\n".join(sorted(includes)) + "\n" + "".join(namespaces))


if __name__ == "__main__":
    main(Path(sys.argv[1]), [Path(page) for page in sys.argv[2:]])
