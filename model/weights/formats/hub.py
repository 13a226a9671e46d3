"""`hf://org/name[@revision]`, through the Hugging Face client and its cache."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vitrail.errors import RunError, UserError


def snapshot(location: str, revision: str | None, files: Sequence[str]) -> Path:
    """Return a local folder, named after the commit, with those of `files` that the repository has."""
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class LateBar(tqdm):
        """Shows only for a real download. The client's own shows for files in the cache too."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"delay": 2})  # type: ignore[no-untyped-call]

    match = re.fullmatch(r"hf://([\w.-]+/[\w.-]+)(?:@(.+))?", location)
    if not match:
        raise UserError(f"{location} is not of the form hf://org/name or hf://org/name@revision.")
    try:
        revision = revision or match[2]
        try:
            return Path(snapshot_download(match[1], revision=revision, allow_patterns=list(files), tqdm_class=LateBar))
        except errors.LocalEntryNotFoundError as error:
            if _status(error) == 404 and (folder := _fetch_by_name(match[1], revision, files, LateBar)):
                return folder
            raise
    except errors.RevisionNotFoundError:
        raise UserError(f"{location}: the repository has no revision {revision}.") from None
    except errors.GatedRepoError:
        raise UserError(
            f"{location} is a gated model. Ask for access on the hub's page for {match[1]}. Once you "
            "have it, run `hf auth login`, or set HF_TOKEN to a token of that account."
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise UserError(f"{location}: no such model on the hub. For a private one, set HF_TOKEN.") from None
    except errors.LocalEntryNotFoundError as error:
        refusal = _status(error)
        reason = f"the hub answers {refusal}" if refusal else "the hub is out of reach, or HF_HUB_OFFLINE is set"
        raise UserError(f"{location} is not in this machine's cache, and {reason}.") from None
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        error_type = UserError if status in (401, 403, 404) else RunError
        raise error_type(f"{location}: the hub answers {status}.") from None


def _fetch_by_name(repository: str, revision: str | None, files: Sequence[str], bar: Any) -> Path | None:
    """Fetch the files one by one, as timm and transformers do. Some mirrors serve files, and no list of them."""
    from huggingface_hub import errors, hf_hub_download

    folder = None
    for name in files:
        try:
            folder = Path(hf_hub_download(repository, name, revision=revision, tqdm_class=bar)).parent
        except errors.LocalEntryNotFoundError as error:
            if _status(error) != 404:
                raise
        except errors.RemoteEntryNotFoundError:
            pass
    return folder


def _status(error: Exception) -> int | None:
    """Return the HTTP status that lies behind one of the client's errors, if the hub answered."""
    return getattr(getattr(error.__cause__, "response", None), "status_code", None)
