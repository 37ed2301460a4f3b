import os
import shutil
from functools import cache

import pytest
from hypothesis import settings
from jaxtyping import install_import_hook

# pytest-xdist gives each worker a core, and threads that share a core are many times slower.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"

# Shape annotations are checked while the tests run.
install_import_hook(
    [f"qkov.{name}" for name in ("linalg", "model", "circuits", "activations", "report")],
    "shape_checks.shapes_only",
)

settings.register_profile("quick", max_examples=25, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


def lacking(reason):
    """A user may lack the hub or a browser. CI may not."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture(scope="session")
def pretrained():
    import qkov

    @cache
    def attempt(name):
        try:
            return qkov.load(name)
        except qkov.LoadError as error:
            return error

    def get(name):
        if isinstance(model := attempt(name), Exception):
            lacking(f"needs the hub: {model}")
        return model

    return get


@pytest.fixture(scope="session")
def gpt2(pretrained):
    return pretrained("openai-community/gpt2")


@pytest.fixture(scope="session")
def gpt2_explorer(gpt2):
    import samples

    import qkov

    return qkov.explore(gpt2, texts=[samples.PROMPT, "a b\n\t␣ 鬱\\xe9"])


@pytest.fixture(scope="session")
def grown(tmp_path_factory):
    """A real run, long enough for induction. The paper's notebook asks for this same one."""
    import qkov

    path = tmp_path_factory.mktemp("grown") / "runs" / "2L"
    qkov.train(output=path, layers=2, steps=1500, snapshots=6)
    return path


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """A tiny GPT-2 with a tokenizer, as save_pretrained leaves it. Do not change it."""
    import samples

    path = tmp_path_factory.mktemp("tiny")
    samples.save_with_tokenizer(path)
    return path


@pytest.fixture(scope="session")
def tiny(folder):
    import qkov

    return qkov.load(folder)


@pytest.fixture(scope="session")
def browser():
    from playwright.sync_api import sync_playwright

    found = filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"]))
    if (path := next(found, None)) is None:
        lacking("needs Chromium on the PATH")
    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-component-update"]
        yield playwright.chromium.launch(executable_path=path, args=flags)
