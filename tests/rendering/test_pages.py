"""A report's page in a browser, if one is installed, and the examples of the manual."""

import re
import shutil

import pytest

import opstudy
from tests import REPOSITORY_ROOT


@pytest.mark.slow
@pytest.mark.parametrize("width", [390, 1280])
def test_page_is_offline_and_table_sorts_and_filters(tmp_path, width):
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium")
    cases = [{"grid": {"shapes": [[[rows, 9]] for rows in range(1, 21)]}}]
    opstudy.study("concat", cases=cases, runners=["torch"], device="cpu").to_html(tmp_path / "page.html")
    requests, errors = [], []
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium)
        page = browser.new_page(offline=True, viewport={"width": width, "height": 800})
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", errors.append)
        page.on("pageerror", errors.append)
        page.goto((tmp_path / "page.html").as_uri())
        assert page.evaluate("document.documentElement.scrollWidth") == width
        case_cells = page.locator(".rows tbody td:first-child")
        page.click("text=Show more")
        assert case_cells.count() == 40
        page.dblclick("th button:text-is('case')")
        assert case_cells.first.inner_text() == "20x9"
        page.fill("input", "13x9 SPLIT")
        assert case_cells.all_inner_texts() == ["13x9"]
    assert not errors
    assert all(url.startswith(("file:", "data:")) for url in requests)


@pytest.mark.slow
def test_python_examples_in_manual_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    variables = {}
    for code in re.findall(r"```python\n(.*?)```", (REPOSITORY_ROOT / "docs/python.md").read_text(), re.S):
        exec(code, variables)
    assert variables["dx"].shape == variables["t"].x.shape
    opstudy.assert_correct(variables["my_concat"], "concat", "int8")


def test_params_example_in_manual_loads(tmp_path):
    (text,) = re.findall(r"```yaml\n(.*?)```", (REPOSITORY_ROOT / "docs/params.md").read_text(), re.S)
    (tmp_path / "mine.yaml").write_text(text)
    assert opstudy.cases("lstm", "mine", tmp_path / "mine.yaml")[1].id == "b16-t25-h512-i80"
