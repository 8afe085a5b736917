"""Usage: extract.py OUTPUT PAGE...

Writes the C++ blocks of the pages as one source file. Each page has a namespace. Its blocks that
start with a type, a function or an include stand there; the others become, in order, the body of one
function, so that a block can use what an earlier one made.
"""

import re
import sys
from pathlib import Path

DECLARES = re.compile(r"(//.*\n)*(#include|struct |class |template |void |int main)")
includes, parts = {"#include <yoke/yoke.hpp>", "#include <fstream>", "#include <iostream>"}, []
for number, page in enumerate(map(Path, sys.argv[2:])):
    text, declarations, statements = page.read_text(), [], []
    for block in re.finditer(r"^```cpp\n(.*?)^```", text, re.M | re.S):
        code, line = block[1], text.count("\n", 0, block.start(1)) + 1
        includes.update(re.findall(r"^#include <.*>", code, re.M))
        plain = f'#line {line} "{page}"\n' + re.sub(r"^#include .*", "", code, flags=re.M)
        plain = plain.replace("int main()", "void program()")
        (declarations if DECLARES.match(code) else statements).append(plain)
    parts += [f"namespace page{number} {{\n", *declarations, "void body() {\n", *statements, "}\n}\n"]
Path(sys.argv[1]).write_text("\n".join(sorted(includes)) + "\n" + "".join(parts))
