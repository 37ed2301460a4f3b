"""Opening a written page in the browser."""

from contextlib import contextmanager


@contextmanager
def opened(browser, path, address="", **options):
    """The page, which must raise no error and fetch nothing."""
    page, faults = browser.new_page(**options), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    page.on("dialog", lambda dialog: faults.append(dialog.dismiss()))
    page.on(
        "request", lambda r: r.url.startswith(("file:", "data:", "blob:")) or faults.append(r.url)
    )
    page.goto(path.as_uri() + address)
    yield page
    page.close()
    assert faults == []


def drawn(page, name):
    """A figure's plot, which is drawn once it is scrolled to."""
    plot = page.locator(f".plot[data-figure='{name}']")
    plot.scroll_into_view_if_needed()
    plot.locator(".main-svg").first.wait_for()
    return plot


def draw_all(page):
    names = page.eval_on_selector_all(".plot", "plots => plots.map(plot => plot.dataset.figure)")
    return [drawn(page, name) for name in names]
