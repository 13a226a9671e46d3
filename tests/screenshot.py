"""A job in the MLflow UI. After a run on the embedded store: `python -m tests.screenshot OUTPUT FILE.png`."""

import contextlib
import os
import signal
import subprocess
import sys
import time

import requests

from tests import servers
from tests.browser import chromium
from vitrail.cluster import storage
from vitrail.jobs.output.summary import Summary


@contextlib.contextmanager
def vitrail_ui(**options):
    """Yield the link that `vitrail ui` prints, once it answers; then end it as Ctrl-C does."""
    command = [sys.executable, "-m", "vitrail.jobs", "ui", "--port", str(servers.free_port())]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, process_group=0, **options) as server:
        try:
            link = server.stdout.readline().strip()
            assert requests.get(link, timeout=300).ok  # the port listens from the start
            yield link
            os.killpg(server.pid, signal.SIGINT)
            assert server.wait(60) == 0
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)


def show_job(browser, link, run_id, charts):
    """Open a job's experiment, unfold its stages, and wait for the charts whose names match `charts`."""
    from selenium.webdriver.support.wait import WebDriverWait

    def found(selector):
        return WebDriverWait(browser, 180).until(lambda _: browser.find_elements("css selector", selector), selector)

    url, session = link.partition("/?")[0], requests.Session()
    session.get(link, timeout=60)
    run = session.get(f"{url}/api/2.0/mlflow/runs/get", {"run_id": run_id}, timeout=60).json()["run"]
    page = f"{link}#/experiments/{run['info']['experiment_id']}/runs"
    # The UI's assistant would have the server look for language models on this machine.
    browser.execute_cdp_cmd("Network.enable", {})
    browser.execute_cdp_cmd("Network.setBlockedURLs", {"urls": ["*/ajax-api/*/assistant/*"]})
    # With no GPU, drawing its spinners takes a core for as long as the server thinks.
    still = "const sheet = new CSSStyleSheet(); document.adoptedStyleSheets = [sheet]; "
    still += "sheet.replaceSync('*, ::before, ::after {animation: none !important; transition: none !important}')"
    browser.execute_cdp_cmd("Page.addScriptToEvaluateOnNewDocument", {"source": still})
    browser.get(f"{page}?workflowType=machine_learning&compareRunsMode=CHART")
    job = f".ag-row:has(a[href*='{run_id}'])"
    found(job)
    for close in browser.find_elements("css selector", "[data-component-id='mlflow.assistant.chat_panel.close']"):
        close.click()
    found(f"{job} button[data-component-id*='runnamecellrenderer']")[0].click()
    found("input[placeholder='Search metric charts']")[0].send_keys(charts)
    found(".js-plotly-plot .scatterlayer path.js-line")


def main(output, file):
    run_id = Summary.open(storage.resolve(output)).snapshot()["mlflow_run_id"]
    with vitrail_ui() as link, chromium(1600, 900) as browser:
        show_job(browser, link, run_id, "train/")
        time.sleep(10)  # the search is applied after a pause, and the charts are then drawn again
        # With no pointer, Plotly shows its toolbars all the time.
        browser.execute_script("document.head.insertAdjacentHTML('beforeend', '<style>.modebar {display: none}')")
        browser.save_screenshot(file)


if __name__ == "__main__":
    main(*sys.argv[1:])
