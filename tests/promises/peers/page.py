"""page.py URL TOKEN: uses the page in headless Chromium. With $SCREENSHOT, it saves a picture there."""

import os
import shutil
import sys

from selenium import webdriver
from selenium.common.exceptions import StaleElementReferenceException
from selenium.webdriver.support.wait import WebDriverWait

URL, TOKEN = sys.argv[1:]
QUIET = ["background-networking", "component-update", "gpu", "quic", "sync"]

options = webdriver.ChromeOptions()
options.binary_location = shutil.which("chromium")
for flag in ["headless", "no-first-run", "no-proxy-server", "window-size=1280,900"]:
    options.add_argument(f"--{flag}")
for feature in QUIET:
    options.add_argument(f"--disable-{feature}")
if os.geteuid() == 0:
    options.add_argument("--no-sandbox")

with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as browser:

    def find(selector):
        return browser.find_elements("css selector", selector)

    def shows(selector, *words):
        wait = WebDriverWait(browser, 20, ignored_exceptions=[StaleElementReferenceException])
        wait.until(
            lambda _: all(word in find(selector)[0].text for word in words),
            f"no {words} in {selector}",
        )

    browser.get(URL)
    shows("#sign-in", "needs a token")
    find("#token")[0].send_keys(TOKEN + "\n")
    shows("#skills", "echo", "frail", "unhealthy")
    shows("#calls", "EXECUTION_CRASHED", "<b>ada</b>", "syscall personality")
    assert len(find("#latency circle")) == 4 and len(find("#latency circle.bad")) == 1

    find("a[href='#echo']")[0].click()
    shows("#description", "<img src=x")
    assert "Oslo" in find("#input")[0].get_property("value")
    find("#input")[0].clear()
    find("#input")[0].send_keys(
        '{"city": "<script>document.title = 1</script>", "n": 12345678901234567890}'
    )
    find("#try button")[0].click()
    shows("#result", '"success"', "<script>", "12345678901234567890")
    shows("#facts", "100.0% of 3")
    assert browser.title == "sandbox" and not find("main img, main b, main script")
    loaded = browser.execute_script(
        "return performance.getEntriesByType('resource').map((entry) => entry.name)"
    )
    assert all(name.startswith(URL) for name in loaded), loaded
    if "SCREENSHOT" in os.environ:
        browser.set_window_size(1280, 1800)
        browser.save_screenshot(os.environ["SCREENSHOT"])
