"""Compiles the C and C++ code of the manual: check.py CXX LIBRARY. Whole programs are run too, and must succeed.

A block without `main` goes into a function that sees the names of context.h, and its definitions go before it.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BLOCK = re.compile(r"^```(cpp|c)\n(.*?)^```", re.MULTILINE | re.DOTALL)
DEFINITION = re.compile(r"^(struct \w+|\w[\w:<>]* \w+\()[^\n;]*\{( +//[^\n]*)?\n.*?^\};?\n", re.MULTILINE | re.DOTALL)
INCLUDE = re.compile(r"^#include.*$", re.MULTILINE)


def blocks():
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]:
        text = page.read_text()
        for block in BLOCK.finditer(text):
            yield block[1], f'#line {text.count(chr(10), 0, block.start(2)) + 1} "{page}"\n', block[2]


def wrapped(number, language, place, code):
    includes = "".join(line + "\n" for line in INCLUDE.findall(code))
    code = INCLUDE.sub("", code)
    if language == "c":
        return f"{includes}void block{number}(void) {{\n{place}{code}}}\n"
    definitions = "".join(found[0] for found in DEFINITION.finditer(code))
    statements = DEFINITION.sub(lambda found: "\n" * found[0].count("\n"), code)
    body = f"struct Code : Context {{ void run() {{\n{place}{statements}}} }};"
    return f"{includes}namespace ferry::block{number} {{\n{place}{definitions}{body}\n}}\n"


def main(compiler, library):
    includes = [f"-I{folder}" for folder in (ROOT, *ROOT.glob("[a-z]*/include"))]
    languages = {"cpp": ["-x", "c++", "-std=c++20"], "c": ["-x", "c", "-std=c99", "-Werror=implicit"]}
    pieces = {"cpp": '#include "tests/docs/context.h"\n', "c": "#include <ferry/c.h>\n"}

    def build(language, source, *options):
        command = [compiler, *includes, *languages[language], "-", "-x", "none", *options]
        subprocess.run(command, input=source, text=True, check=True)

    found = list(blocks())
    assert len(found) > 20, "the blocks were not found"
    with tempfile.TemporaryDirectory() as folder:
        for number, (language, place, code) in enumerate(found):
            if "int main(" in code:
                build(language, place + code, library, f"-Wl,-rpath,{Path(library).parent}", "-o", f"{folder}/program")
                subprocess.run([f"{folder}/program"], cwd=folder, check=True)
            else:
                pieces[language] += wrapped(number, language, place, code)
    for language in {language for language, _, _ in found}:
        build(language, pieces[language], "-fsyntax-only")


if __name__ == "__main__":
    main(*sys.argv[1:])
