"""The account in an Azure URL. The client is a stand-in that takes adlfs's options, with a memory for each account."""

import importlib.machinery
import sys
import types

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from fsspec.registry import _registry

from vitrail.cluster import storage
from vitrail.errors import UserError

FIRST, SECOND = (f"abfss://data@{account}.dfs.core.windows.net" for account in ("first", "second"))


class Accounts(MemoryFileSystem):
    protocol = "abfss"

    def __init__(self, account_name="default", account_host=None, **options):
        super().__init__(**options)
        self.place, self.store, self.pseudo_dirs = (account_name, account_host), {}, [""]

    @classmethod
    def _strip_protocol(cls, path):
        if "://" not in path:
            return path.rstrip("/")
        authority, _, rest = path.partition("://")[2].partition("/")
        return f"/{authority.partition('@')[0]}/{rest}".rstrip("/")

    def pipe_file(self, path, value, **_):
        self.store[path] = fsspec.implementations.memory.MemoryFile(self, path, value)


@pytest.fixture(autouse=True)
def adlfs(monkeypatch):
    module = types.ModuleType("adlfs")
    module.__spec__ = importlib.machinery.ModuleSpec("adlfs", None)
    monkeypatch.setitem(sys.modules, "adlfs", module)
    monkeypatch.setitem(_registry, "abfss", Accounts)
    monkeypatch.delenv("AZURE_STORAGE_CONNECTION_STRING", raising=False)
    yield
    Accounts.clear_instance_cache()


@pytest.mark.parametrize(
    ("url", "place"),
    [
        ("abfss://data/me@home", ("default", None)),
        ("abfss://data@lab.dfs.core.windows.net/x", ("lab", None)),
        ("abfss://data@lab/x", ("lab", None)),
        ("abfss://data@lab.dfs.core.usgovcloudapi.net/x", ("lab", "lab.blob.core.usgovcloudapi.net")),
    ],
)
def test_the_client_is_for_the_account_in_the_url(url, place):
    assert storage.filesystem(url)[0].place == place


def test_two_accounts_are_read_and_emptied_apart():
    roots = {FIRST: b"1", SECOND: b"2", "abfss://data": b"3"}
    for root, content in roots.items():
        storage.write(f"{root}/folder/file", content)
    assert storage.read_ranges([(f"{root}/folder/file", 0, 1) for root in roots]) == [*roots.values()]
    storage.remove(f"{SECOND}/folder")
    assert [storage.exists(f"{root}/folder/file") for root in roots] == [True, False, True]


def test_a_connection_string_for_another_account_is_refused(monkeypatch):
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", "AccountName=first;AccountKey=c2VjcmV0")
    storage.write(f"{FIRST}/file", b"")
    with pytest.raises(UserError, match=r"in the account second, .* would lead to first") as refusal:
        storage.read(f"{SECOND}/file")
    assert "c2VjcmV0" not in str(refusal.value)
