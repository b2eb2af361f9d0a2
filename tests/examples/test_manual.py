"""The manual's code runs, and its links lead somewhere."""

import doctest
import re
from pathlib import Path

import pytest

from scanfold.codegen import toolchain
from scanfold.codegen.simulator.building import build
from scanfold.codegen.simulator.running import execute

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


def test_the_tutorial_goes_from_a_mistake_to_a_program(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = doctest.testfile(str(ROOT / "docs" / "tutorial.md"), module_relative=False)
    assert result.attempted and not result.failed
    files = {name: (tmp_path / "module" / name).read_text() for name in ("synapse.cu", "synapse.h")}
    (files["main.cc"],) = blocks("docs/tutorial.md", "cpp")
    assert execute([build(files, "sm_90")]) == "0.3679\n"
    assert toolchain.link(files, "sm_90").exists()


def test_the_readme_computes_the_selective_scan():
    names = {}
    exec(*blocks("README.md", "python"), names)
    assert names["y"][0, 0, -1] == pytest.approx(16 * 0.1 / (1 - 2.718281828**-0.1), rel=1e-5)


@pytest.mark.parametrize(
    ("page", "printed"),
    [("cpu.md", "block=4"), ("derivations.md", "0.75"), ("training.md", "min_gru_backward"), ("modules.md", "")],
)
def test_a_page_runs(page, printed, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in blocks(f"docs/{page}", "python"):
        if "softmax_cuda" not in block:  # That one needs a GPU.
            exec(block, names)
    assert printed in capsys.readouterr().out if printed else (tmp_path / "modules" / "softmax.cu").exists()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
