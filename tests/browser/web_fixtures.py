"""The onnxruntime-web that `make test` installs, and pages that several tests share."""

from functools import cache
from pathlib import Path

from onnxproof.runtimes.browser.installation import find_installation
from onnxproof.runtimes.browser.page import Page

ORT_WEB = Path(__file__).parent / "node_modules" / "onnxruntime-web"


def fake_package(folder, module="", version="1.0.0"):
    (folder / "dist").mkdir(parents=True)
    (folder / "package.json").write_text(f'{{"name": "onnxruntime-web", "version": "{version}"}}')
    (folder / "dist" / "ort.webgpu.min.mjs").write_text(module)
    return folder


def shared_pages(scratch, stack):
    """A function from a back end to its one page. A new page takes seconds to compile the runtime."""

    @cache
    def page_on(backend):
        page = Page(find_installation(backend, ORT_WEB), backend, scratch)
        stack.callback(page.close)
        return page

    return page_on
