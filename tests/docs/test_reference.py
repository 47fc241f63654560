"""The manual misses no public name, and all that it names exists."""

import re
from importlib.util import find_spec

import pytest

import iree_py
from iree_py.cli.main import SUBCOMMANDS, main
from tests.docs.pages import CHECKOUT, PAGES, blocks, prose, read

COMMANDS, API = CHECKOUT / "docs" / "commands.md", CHECKOUT / "docs" / "api.md"
FOLDERS = "iree_py|flow|stream|hal|drivers|tests|benchmarks|examples|docs"

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@pytest.mark.parametrize("name", [module.__name__.rpartition(".")[2] for module in SUBCOMMANDS])
def test_every_command_has_an_example_and_every_option_is_described(name, capsys):
    with pytest.raises(SystemExit):
        main([name, "--help"])
    options = set(re.findall(r"--[\w-]+", capsys.readouterr().out.partition("\n\n")[0]))
    assert options
    assert options <= set(re.findall(r"--[\w-]+", read(COMMANDS)))
    assert any(block.is_run and f"iree-py {name}" in block.text for block in blocks(COMMANDS))


def test_every_public_name_is_described():
    assert [name for name in iree_py.__all__ if f"`{name}`" not in read(API)] == []


def test_the_readme_lists_every_page():
    readme, *others = PAGES
    listed = read(readme)
    assert [page for page in others if f"({page.relative_to(CHECKOUT)})" not in listed] == []


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https://)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


@each_page
def test_files_programs_and_make_targets_exist(page):
    text = read(page)
    paths = re.findall(rf"[` ]((?:{FOLDERS})/[\w/.*]*)", text)
    assert [path for path in paths if not any(CHECKOUT.glob(path.rstrip("/.")))] == []
    assert [name for name in re.findall(r"python -m ([\w.]+)", text) if not find_spec(name)] == []
    targets = re.findall(r"(?m)^([\w-]+):", read(CHECKOUT / "Makefile"))
    assert set(re.findall(r"(?m)(?:`|^)make ([\w-]+)(?=`| [ A-Z]|$)", text)) <= set(targets)
