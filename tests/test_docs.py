"""The examples in the manual run, its links lead somewhere, and it leaves nothing public out."""

import inspect
import re
import runpy

import numpy as np
import pytest
from support import ROOT, optional
from support.manual import DOCS, EXAMPLE
from support.peers import hub_folder

import flux
from flux.backends.backend import opened

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(DOCS.glob("*.md"))]
PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (flux, flux.data, flux.linalg, flux.models)
    for name in module.__all__
    if name not in ("data", "linalg", "models")
}


def needs_the_hub(example):
    return "Tokenizer.from_pretrained" in example


@pytest.mark.parametrize(
    "page", [p for p in PAGES if "```python" in p.read_text()], ids=lambda p: p.name
)
def test_the_examples_of_a_page_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(flux.data, "mnist", lambda *_, **__: flux.data.mnist_sample())
    namespace = {"__name__": "__main__"}
    if page.name == "onnx.md":
        optional("onnx"), optional("onnxruntime")
    try:
        for example in EXAMPLE.findall(page.read_text()):
            if not needs_the_hub(example):
                exec(compile(example, page.name, "exec"), namespace)
    finally:
        opened.pop("toy", None)  # extending.md's device


@pytest.mark.slow
def test_the_examples_that_need_the_hub_run(capsys):
    optional("tokenizers")
    hub_folder("HuggingFaceTB/SmolLM2-135M-Instruct")
    for page in PAGES:
        for example in filter(needs_the_hub, EXAMPLE.findall(page.read_text())):
            exec(compile(example, page.name, "exec"), {})
            assert "Paris" in capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_local_links_exist(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    links = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_python_block_is_written_so_that_it_would_not_run(page):
    text = page.read_text()
    assert len(re.findall(r"(?:```|~~~) *py", text, re.IGNORECASE)) == len(EXAMPLE.findall(text))


def test_each_page_is_in_the_navigation_and_in_the_contents():
    pages = {page.name for page in DOCS.glob("*.md")}
    navigation = re.findall(r" ([\w-]+\.md)$", (ROOT / "mkdocs.yml").read_text(), re.M)
    contents = re.findall(r"\(([\w-]+\.md)\)", (DOCS / "index.md").read_text())
    assert set(navigation) == {"index.md", *contents} == pages


def test_the_reference_lists_each_public_name_once():
    listed = re.findall(
        r"^::: (flux\.(?:data\.|linalg\.|models\.)?\w+)$", (DOCS / "api.md").read_text(), re.M
    )
    assert sorted(listed) == sorted(PUBLIC)


def test_each_public_name_has_a_docstring_of_its_own():
    def is_documented(thing):  # a dataclass without one is given its signature
        return thing.__doc__ and not thing.__doc__.startswith(f"{thing.__name__}(")

    assert [name for name, thing in PUBLIC.items() if not is_documented(thing)] == []


def test_each_public_method_has_a_docstring_or_is_numpys():
    bare = [
        f"{name}.{attribute}"
        for name, thing in PUBLIC.items()
        if inspect.isclass(thing)
        for attribute, member in inspect.getmembers(thing)
        if (inspect.isfunction(member) or isinstance(member, property))
        and not attribute.startswith("_")
        and not (hasattr(thing, "__array_ufunc__") and hasattr(np.ndarray, attribute))
        and not inspect.getdoc(member)
    ]
    assert bare == []


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        ("[The zoo](../model_zoo/README.md#results)", "The zoo (`model_zoo/README.md`)"),
        ("[`pinn.py`](../model_zoo/pinn.py)", "`model_zoo/pinn.py`"),
        ("[Layers](layers.md), ![a chart](../chart.png)",) * 2,
    ],
)
def test_the_site_shows_a_link_that_leaves_it_as_a_path(written, shown):
    assert runpy.run_path(DOCS / "outside_links.py")["on_page_markdown"](written) == shown
