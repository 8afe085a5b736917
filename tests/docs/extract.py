"""Usage: extract.py OUTPUT CHECKS PAGE...

Writes the C++ blocks of the pages as one source file, with a test for each page. Each page has a
namespace. Its blocks that start with a type, a function or an include stand there. The others
become, in order, the body of its test, so that a block can use what an earlier one made. The test
ends with the block that CHECKS has under the page's name.
"""

import re
import sys
from pathlib import Path

DECLARES = re.compile(r"(//.*\n)*(#include|struct |class |template |void |float |int main)")
INCLUDES = {
    "#include <doctest/doctest.h>",
    "#include <yoke/yoke.hpp>",
    "#include <fstream>",
    "#include <iostream>",
}


def blocks_of(path: Path) -> list[tuple[str, str, str]]:
    """Returns each block's nearest heading, its code, and a #line directive for it."""
    text = path.read_text()
    blocks = []
    for block in re.finditer(r"^```cpp\n(.*?)^```", text, re.M | re.S):
        before = text[: block.start(1)]
        line = before.count("\n") + 1
        heading = re.findall(r"^#+ (.*)", before, re.M)[-1]
        blocks.append((heading, block[1], f'#line {line} "{path}"\n'))
    return blocks


def read_page(page: Path, checks: dict[str, str]) -> tuple[set[str], str]:
    """Returns the include lines of a page's blocks, and the rest of their code."""
    includes: set[str] = set()
    declarations, statements = "", ""
    for _, code, position in blocks_of(page):
        includes.update(re.findall(r"^#include <.*>", code, re.M))
        plain = re.sub(r"^#include .*", "", code, flags=re.M)
        plain = plain.replace("int main()", "void program()")
        if DECLARES.match(code):
            declarations += position + plain
        else:
            statements += position + plain
    if not declarations and not statements:
        return includes, ""
    if page.name not in checks:
        sys.exit(f"{page.name} has examples, but the file of checks has no block for it.")
    statements += checks[page.name]
    for function in re.findall(r"^(?:void|float) (\w+)\(", declarations, re.M):
        if f"{function}(" not in statements:
            sys.exit(f"{page.name} defines {function}, which nothing calls.")
    return includes, f'{declarations}TEST_CASE("{page.name}") {{\n{statements}}}\n'


def main(output: Path, checks_page: Path, pages: list[Path]) -> None:
    checks = {name: position + code for name, code, position in blocks_of(checks_page)}
    includes, namespaces = set(INCLUDES), []
    for number, page in enumerate(pages):
        page_includes, code = read_page(page, checks)
        includes |= page_includes
        namespaces.append(f"namespace page{number} {{\n{code}}}\n")
    output.write_text("\n".join(sorted(includes)) + "\n" + "".join(namespaces))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), [Path(page) for page in sys.argv[3:]])
