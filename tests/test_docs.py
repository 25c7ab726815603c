"""The manual is true: its examples run, and the links, names and commands that it gives exist."""

import json
import pkgutil
import re
import shlex
from pathlib import Path

import pytest

from refimpl.cli.main import build_parser
from tools.write_op_reference import op_reference

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
COURSE = sorted([*ROOT.glob("notebooks/**/*.md"), *ROOT.glob("notebooks/*.ipynb")])
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda it: str(it.relative_to(ROOT)))


def markdown(page):
    text = page.read_text(encoding="utf-8")
    if page.suffix != ".ipynb":
        return text
    cells = json.loads(text)["cells"]
    return "\n".join("".join(it["source"]) for it in cells if it["cell_type"] == "markdown")


def blocks(page, *languages):
    return "\n".join(code for kind, code in BLOCK.findall(markdown(page)) if kind in languages)


def prose(page):
    return BLOCK.sub("", markdown(page))


def code_spans(page):
    return re.findall(r"`([^`]+)`", prose(page))


def links(page):
    """The file and the anchor of each relative link."""
    for link in re.findall(r"\]\(([^)\s:]+)\)", re.sub(r"`[^`]+`", "", prose(page))):
        path, _, anchor = link.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", it.lower()).replace(" ", "-") for it in headings}


@each(PAGES)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (script := tmp_path / "examples.py").write_text(blocks(page, "python"), encoding="utf-8")
    exec(compile(script.read_text(encoding="utf-8"), str(script), "exec"), {})


@each(PAGES + COURSE)
def test_links_lead_somewhere(page):
    for target, anchor in links(page):
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_readme_leads_to_every_page():
    readme, *others = PAGES
    assert {it.resolve() for it in others} <= {target for target, _ in links(readme)}


@each(PAGES)
def test_names_and_paths_exist(page):
    for span in code_spans(page):
        if name := re.match(r"(refimpl|fastpath)(\.\w+)+", span):
            pkgutil.resolve_name(name[0])
        if re.fullmatch(r"(refimpl|fastpath|tests|tools)/[\w/.]+", span):
            assert (ROOT / span).exists()


@each(PAGES)
def test_commands_parse(page, capsys):
    parser = build_parser()
    for line in re.findall(r"^(?:\$ )?truefold (.*)", blocks(page, "sh", "console"), re.MULTILINE):
        parser.parse_args(shlex.split(line, comments=True))
    # A sentence may leave out a command's arguments, so only its options are looked up.
    for program, *words in map(str.split, code_spans(page)):
        if program == "truefold" and words:
            with pytest.raises(SystemExit, match="0"):
                parser.parse_args([words[0], "--help"])
            known = re.findall(r"-[\w-]+", capsys.readouterr().out)
            assert {it for it in words if it.startswith("-")} <= set(known)


def test_the_op_reference_is_current():
    assert (ROOT / "docs/ops.md").read_text(encoding="utf-8") == op_reference()
