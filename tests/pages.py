"""Opening a written page in the browser."""

from contextlib import contextmanager


@contextmanager
def opened(browser, path):
    """The page, which must raise no error and fetch nothing."""
    page, faults = browser.new_page(), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    page.on("dialog", lambda dialog: faults.append(dialog.dismiss()))
    page.on(
        "request", lambda r: r.url.startswith(("file:", "data:", "blob:")) or faults.append(r.url)
    )
    page.goto(path.as_uri())
    yield page
    page.close()
    assert faults == []
