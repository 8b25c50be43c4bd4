"""A bucket or a folder, through obstore. A request that fails is repeated until it succeeds."""

from __future__ import annotations

import asyncio
import ipaddress
import math
import os
import re
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import SplitResult, unquote, urlsplit

from horosign._errors import HorosignError

_Result = TypeVar("_Result")
# A request is given up and repeated after this long, plus the time for its bytes on a slow link.
_REQUEST_SECONDS, _SLOWEST_BYTES_A_SECOND = 10, 20_000
_AWAY_SECONDS = 2  # Without an answer.
_ENDPOINT_VARIABLES = {
    "s3": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
    "az": ("AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT"),
}
_NO_BUCKET = re.compile("NoSuchBucket|ContainerNotFound")
_WRONG_KEYS = re.compile(r"InvalidAccessKeyId|SignatureDoesNotMatch|AccessDenied|\b40[13] [FU]")


def _obstore() -> Any:
    try:
        import obstore.store
    except ImportError:
        raise ImportError("hs.Swarm needs obstore; run `pip install horosign[swarm]`") from None
    return obstore


def _is_on_this_host(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def _from_url(url: str, has_secret: bool, may_make_folder: bool) -> Any:
    stores, parts = _obstore().store, urlsplit(url)
    if "://" not in url or parts.scheme == "file":
        folder = Path(unquote(parts.path) if "://" in url else url).expanduser()
        if not folder.is_dir() and (folder.exists() or not may_make_folder):
            raise ValueError(f"'{folder}' is not a folder; pass the folder or the bucket of a run")
        return stores.LocalStore(folder, automatic_cleanup=True, mkdir=True)
    if "@" in parts.netloc or parts.query:
        raise ValueError(
            "the store's URL has a user, a password or a query in it; give the keys in the "
            "environment, such as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
        )
    # This module repeats requests and limits their time, so the client does neither.
    options = {
        "client_options": {"allow_http": True, "timeout": "1d"},
        "retry_config": {"max_retries": 0},
    }
    bucket, _, prefix = unquote(parts.path).strip("/").partition("/")
    is_server = parts.scheme in ("http", "https") and bool(bucket)
    if not (is_server or parts.scheme in ("s3", "gs", "az")):
        raise ValueError(
            f"'{url}' is not a URL that hs.Swarm supports; pass a folder, s3://, gs:// or "
            "az://bucket/run, or for an S3 server https://host:port/bucket/run"
        )
    endpoint = f"{parts.scheme}://{parts.netloc}" if is_server else None
    for own in _endpoints("s3" if is_server else parts.scheme, endpoint):
        _require_safe(own, has_secret)
        # With no keys the client would ask Amazon's metadata address, which has none for others.
        is_foreign = parts.scheme != "az" and not (own.hostname or "").endswith(".amazonaws.com")
        if is_foreign and not os.environ.get("AWS_ACCESS_KEY_ID"):
            raise ValueError(
                f"there are no keys for the store at {own.hostname}; set AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY"
            )
    try:
        if is_server:
            return stores.S3Store(bucket, prefix=prefix or None, endpoint=endpoint, **options)
        return stores.from_url(url, **options)
    except _obstore().exceptions.BaseError as error:
        cause = str(error).partition("\n")[0]  # The rest may show the keys.
        raise ValueError(
            f"the settings for '{url}' are incomplete or invalid: {cause}; check the URL and the "
            "store's environment variables"
        ) from None


def _endpoints(scheme: str, *given: str | None) -> list[SplitResult]:
    """Those that are `given`, and those that the environment may give the client."""
    names = _ENDPOINT_VARIABLES.get(scheme, ())
    return [urlsplit(own) for own in (*given, *map(os.environ.get, names)) if own]


def _require_safe(endpoint: SplitResult, has_secret: bool) -> None:
    if endpoint.scheme == "http" and not (has_secret or _is_on_this_host(endpoint.hostname)):
        raise ValueError(
            f"the store at {endpoint.hostname} is reached over plain http, which anyone on the way "
            "can read and change; set HOROSIGN_SECRET on every site, or use https"
        )


def _checked(store: Any, has_secret: bool) -> Any:
    """One that the user has made."""
    if not hasattr(store, "put_async"):
        raise ValueError(f"the store is a {type(store).__name__}; pass a URL or an obstore store")
    scheme = {"S3Store": "s3", "AzureStore": "az"}.get(type(store).__name__, "")
    given = getattr(store, "config", {}).get("endpoint"), getattr(store, "url", None)
    for endpoint in _endpoints(scheme, *given):
        _require_safe(endpoint, has_secret)
    return store


def _cause(error: BaseException) -> str:
    """In words of our own or the server's short code, since its whole answer may quote a key."""
    text = str(error)
    if isinstance(error, asyncio.TimeoutError):
        return "it does not answer"
    for pattern in (r"<Code>(\w+)<", r"([A-Z][a-z ]+) \(os error", r"code: ([45]\d\d [\w ]+)"):
        if found := re.search(pattern, text):
            return found[1]
    return "the connection failed" if "error sending request" in text else type(error).__name__


class Store:
    def __init__(self, url: Any, has_secret: bool, may_make_folder: bool = True) -> None:
        if isinstance(url, str | os.PathLike):
            self._store = _from_url(os.fspath(url), has_secret, may_make_folder)
            self.name = f"'{os.fspath(url)}'"
        else:
            self._store, self.name = _checked(url, has_secret), f"the {type(url).__name__}"
        self.counts: Counter[str] = Counter()  # Requests by kind, and bytes.
        self.is_proven = False  # Until then, wrong keys or a missing bucket are a mistake.
        self.gives_up_after = math.inf
        self._asked_at: float | None = None  # Of the first request since the last answer.
        self._failing: dict[object, tuple[float, str]] = {}  # By request: since when, and why.

    @property
    def trouble(self) -> tuple[float, str] | None:
        """For how many seconds a request has been failing, and why. Any thread may ask."""
        since, cause = min(self._failing.copy().values(), default=(None, ""))
        return None if since is None else (time.monotonic() - since, cause)

    @property
    def is_away(self) -> bool:
        """Any thread may ask."""
        asked_at = self._asked_at
        is_silent = asked_at is not None and time.monotonic() - asked_at > _AWAY_SECONDS
        return is_silent or bool(self._failing)

    def failure(self, cause: str) -> HorosignError:
        return HorosignError(
            f"the store {self.name} cannot be used: {cause}. Check its address, its keys and its "
            "free space, and start again; the run itself is not harmed"
        )

    def _refuse_mistake(self, error: BaseException) -> None:
        if _NO_BUCKET.search(str(error)):
            raise ValueError(f"the bucket of {self.name} does not exist; create it first") from None
        is_denied = type(error).__name__ in ("PermissionDeniedError", "UnauthenticatedError")
        if is_denied or _WRONG_KEYS.search(str(error)) or "Permission denied" in str(error):
            raise ValueError(
                f"the store {self.name} refuses this site ({_cause(error)}); give it keys or "
                "rights that may read, write, list and delete there"
            ) from None

    async def _request(
        self, kind: str, size: int, call: Callable[[], Awaitable[_Result]]
    ) -> _Result:
        began, pause, key = time.monotonic(), 0.02, object()
        seconds = _REQUEST_SECONDS + size / _SLOWEST_BYTES_A_SECOND
        try:
            while True:
                self.counts[kind] += 1
                self._asked_at = self._asked_at or time.monotonic()
                try:
                    result = await asyncio.wait_for(call(), seconds)
                except (_obstore().exceptions.BaseError, OSError, asyncio.TimeoutError) as error:
                    if not self.is_proven:
                        self._refuse_mistake(error)
                    self._failing[key] = began, _cause(error)
                else:
                    self._asked_at = None
                    return result
                if time.monotonic() - began > self.gives_up_after:
                    raise self.failure(self._failing[key][1])
                await asyncio.sleep(pause := min(2 * pause, 1.0))
        finally:
            self._failing.pop(key, None)

    async def get(self, name: str, size: int = 0) -> memoryview | None:
        """None if there is no such object. `size` is the most that it is expected to have."""

        async def call() -> memoryview | None:
            try:
                return memoryview(await (await self._store.get_async(name)).bytes_async())
            except FileNotFoundError as error:
                if _NO_BUCKET.search(str(error)):
                    raise
                return None

        found = await self._request("get", size, call)
        self.counts["bytes_received"] += len(found or ())
        return found

    async def put(self, name: str, content: bytes, *, creates: bool = False) -> bool:
        """If it only `creates`, False says that one exists, which an earlier try may have made."""

        async def call() -> bool:
            mode = "create" if creates else "overwrite"
            try:
                await self._store.put_async(name, content, mode=mode, use_multipart=False)
            except _obstore().exceptions.AlreadyExistsError:
                return False
            return True

        self.counts["bytes_sent"] += len(content)
        return await self._request("put", len(content), call)

    async def names(self, folder: str | None, after: str | None = None) -> list[str]:
        async def call() -> list[str]:
            listing = self._store.list(folder, offset=after, chunk_size=1000)
            return [found["path"] async for chunk in listing for found in chunk]

        return sorted(await self._request("list", 1 << 20, call))

    async def top_level(self) -> set[str]:
        found = await self._request("list", 0, self._store.list_with_delimiter_async)
        return {*found["common_prefixes"], *(own["path"] for own in found["objects"])}

    async def written_at(self, name: str) -> float:
        """By the store's clock."""
        found = await self._request("get", 0, lambda: self._store.head_async(name))
        return float(found["last_modified"].timestamp())

    async def delete(self, names: Sequence[str]) -> None:
        """Whatever is left, as when two sites clean up at once, goes at the next clean-up."""

        async def call() -> None:
            try:
                await self._store.delete_async(list(names))
            except FileNotFoundError:
                return

        if names:
            await self._request("delete", 100 * len(names), call)
