"""Debian's headless Chromium, kept off every address but loopback."""

import contextlib
import shutil

import pytest


@contextlib.contextmanager
def chromium(width=1440, height=900):
    program, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (program and driver):
        pytest.skip("needs Chromium: run `sudo apt-get install chromium chromium-driver`")
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = program
    for argument in (
        *("--headless=new", "--no-sandbox", "--disable-dev-shm-usage", "--disable-gpu", "--hide-scrollbars"),
        *("--disable-background-networking", "--disable-component-update", "--no-first-run", "--no-proxy-server"),
        *("--disable-extensions", "--disable-software-rasterizer", "--renderer-process-limit=1"),
        "--js-flags=--max-lazy --no-opt --no-maglev",  # a page is seen once, so compiling its scripts never pays
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        f"--window-size={width},{height}",
    ):
        options.add_argument(argument)
    # With both paths given, Selenium does not run its manager, which downloads drivers and reports usage.
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser
