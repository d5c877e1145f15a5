import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

from snugbatch.cli.demo import steps
from snugbatch.cli.demo.inputs import write_inputs

# The browser must contact no host of its own accord, and can resolve none.
_OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-domain-reliability",
    "--disable-sync",
    "--no-pings",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    """The demo's (data, strategy) by name: tokens, pairs, photos, lines and records."""
    folder = tmp_path_factory.mktemp("demo")
    write_inputs(folder / "inputs")
    (folder / "stores").mkdir()
    loaders = {step.__name__: step(folder) for step in steps.ALL if step is not steps.stream}
    return {name: (loader.data, loader.strategy) for name, loader in loaders.items()}


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        pytest.skip("install Chromium to run this test")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=chromium, args=_OFFLINE, chromium_sandbox=os.geteuid() != 0
        )
        yield browser
        browser.close()


@pytest.fixture(scope="module")
def tab(browser):
    return browser.new_context(offline=True).new_page()


@pytest.fixture
def show(tab, tmp_path):
    """Opens HTML from a file. The test fails if the page asks for anything else, or makes the browser complain."""
    path, mishaps = tmp_path / "report.html", []
    listeners = {
        "request": lambda request: request.url.startswith(("data:", path.as_uri())) or mishaps.append(request.url),
        "console": lambda message: mishaps.append(message.text),
        "dialog": lambda dialog: (mishaps.append(dialog.message), dialog.dismiss()),
    }
    for event, listener in listeners.items():
        tab.on(event, listener)

    def show(html, width=1100):
        path.write_text(html, "utf-8")
        tab.set_viewport_size({"width": width, "height": 800})
        tab.goto(path.as_uri())
        return tab

    yield show
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert not mishaps
