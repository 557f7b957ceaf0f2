"""Opening pages in a real browser."""

import html
import json
import os
import re
import shutil
import subprocess

_MEASURING_SCRIPT = """
addEventListener("load", () => {
  const found = {};
  for (const frame of document.querySelectorAll("iframe")) {
    const page = frame.contentDocument, root = page.documentElement;
    page.querySelectorAll("details").forEach(details => details.open = true);
    found[frame.name] = {
      heading: page.querySelector("h1").textContent,
      text: page.body.textContent,
      elements: [...new Set([...page.body.querySelectorAll("*")].map(element => element.localName))],
      shades: [...page.querySelectorAll(".passage span")].map(span => getComputedStyle(span).backgroundColor),
      overflow: root.scrollWidth - root.clientWidth,
      loaded: [...page.images].map(image => image.complete && image.naturalWidth > 0),
    };
  }
  document.querySelector("pre").textContent = JSON.stringify(found);
});
"""


def measured_in_chromium(pages, scratch, width):
    """By name: what each page turns out to be in a frame of this width."""
    frames = "".join(
        f'<iframe name="{name}" width="{width}" src="{path.as_uri()}"></iframe>' for name, path in pages.items()
    )
    wrapper = scratch / "wrapper.html"
    wrapper.write_text(f"<!doctype html><pre></pre>{frames}<script>{_MEASURING_SCRIPT}</script>")
    flags = [
        *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
        *("--disable-component-update", "--disable-sync", f"--user-data-dir={scratch / 'profile'}"),
        *["--no-sandbox"] * (os.geteuid() == 0),
        "--allow-file-access-from-files",  # lets the wrapper measure its frames
    ]
    command = [shutil.which("chromium"), *flags, "--dump-dom", wrapper.as_uri()]
    shown = subprocess.run(command, capture_output=True, text=True, check=True, timeout=300).stdout
    return json.loads(html.unescape(re.search(r"<pre>(.*?)</pre>", shown)[1]))
