"""The LoRA adapters of the rig: their folders, and the list that both frontends follow."""

import json

import httpx

from e2e.chaos import PATIENCE_S
from e2e.harness.host import wait_until
from runtime_tests.support.adapters import save_adapter
from warmroute.local.fleet import replace_file
from warmroute.protocol.reports import STATUS_PATH

STEADY = ("sql", "support")
# This one goes back and forth between two versions.
CHANGING = "changing"


class Adapters:
    def __init__(self, folder, frontend_urls):
        self.file = folder / "list.json"
        self.folders = {name: save_adapter(folder / name, name) for name in STEADY}
        self.swaps_begun = self.swaps_ended = 0
        self._versions = [save_adapter(folder / f"version-{number}", str(number)) for number in range(2)]
        self._folder, self._urls = folder, frontend_urls
        self._guests = {}
        self.write_list()

    def write_list(self):
        listed = self.folders | {CHANGING: self._versions[self.swaps_begun % 2]} | self._guests
        replace_file(self.file, json.dumps([{"name": name, "model": at} for name, at in listed.items()]).encode())

    def swap_version(self):
        self.swaps_begun += 1
        self.write_list()
        self._wait_for(self._versions[self.swaps_begun % 2], "Ready")
        self.swaps_ended += 1

    def replace_guest(self, name, *, has_files):
        """Lists an adapter that no client asks for, in the place of the last such."""
        folder = save_adapter(self._folder / name, name) if has_files else str(self._folder / name)
        self._guests = {name: folder}
        self.write_list()
        self._wait_for(folder, "Ready" if has_files else "Failed")

    def _wait_for(self, folder, state):
        def has_state(url):
            try:
                models = httpx.get(url + STATUS_PATH, verify=False).json()["models"]
            except httpx.TransportError:
                return False
            reports = [report for model in models for report in model.get("adapters", ())]
            return any((report["source"]["model"], report["state"]) == (folder, state) for report in reports)

        for url in self._urls:
            wait_until(lambda url=url: has_state(url), f"the adapter in {folder} to be {state}", PATIENCE_S)
