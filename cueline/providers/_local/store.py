"""The on-disk model cache. Entries are created atomically, so an existing entry needs no network access."""

import hashlib
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from fnmatch import fnmatchcase
from http import HTTPStatus
from pathlib import Path

from cueline.extras import require_extra
from cueline.providers._local.environment import configure_environment
from cueline.providers.load_progress import report_progress
from cueline.providers.loading import ModelError

configure_environment()
with require_extra("local"):
    import filelock
    import huggingface_hub as hub
    import platformdirs
    from huggingface_hub import errors as hub_errors
    from huggingface_hub.utils.tqdm import are_progress_bars_disabled

Converter = Callable[[Path, Path], None]
"""Reads a model from the first directory and writes it, in another format, to the second."""

_REPO_ID_PATTERN = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_DIGEST_LENGTH = 10
_UNAVAILABLE_STATUSES = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND)


def get_cache_directory() -> Path:
    """Return the directory that `CUELINE_CACHE` names, or the platform's default."""
    configured_path = os.environ.get("CUELINE_CACHE")
    return Path(configured_path).expanduser() if configured_path else platformdirs.user_cache_path("cueline")


def find_local_path(model: str) -> Path | None:
    """Return the absolute path of the file or directory `model`, or None if it does not exist."""
    path = Path(model).expanduser()
    return path.resolve() if model and path.exists() else None


def find_local_file(model: str, pattern: str) -> Path | None:
    """Return the file `model`, or the only file that matches `pattern` in the directory `model`, or None."""
    path = find_local_path(model)
    return get_only_file(path, pattern) if path and path.is_dir() else path


def get_only_file(directory: Path, pattern: str) -> Path:
    """Return the file in `directory` that matches `pattern`. Raise `ModelError` unless exactly one does."""
    matching_paths = list(directory.glob(pattern))
    if len(matching_paths) != 1:
        raise ModelError(f"{directory} must contain exactly one {pattern} file, found {len(matching_paths)}")
    return matching_paths[0]


def download_files(repo_id: str, *filenames: str) -> Path:
    """Cache `filenames` from a hub repository in one directory, and return the path of the first."""
    _validate_repo_id(repo_id)

    def populate_entry(entry_directory: Path, download_directory: Path) -> None:
        _download_to_directory(repo_id, filenames, download_directory)
        for filename in filenames:
            (download_directory / filename).rename(entry_directory / Path(filename).name)

    basename = Path(filenames[0]).name
    return _get_or_create_entry(_format_entry_name(basename, repo_id, *filenames), populate_entry) / basename


def download_hub_file(hub_path: str) -> Path:
    """Cache the file at `hub_path`, which has the form `owner/repo/path`, and return its local path."""
    match hub_path.split("/", 2):
        case [owner, repo_name, filename] if _REPO_ID_PATTERN.fullmatch(f"{owner}/{repo_name}"):
            return download_files(f"{owner}/{repo_name}", filename)
    raise ModelError(f"{hub_path!r} is not a file or a hub name like owner/repo/file")


def convert_model(model: str, patterns: Sequence[str], converter: Converter, format_version: str) -> Path:
    """Return the cache directory with the output of `converter`, which runs only on a cache miss.

    Args:
        model: A local directory or a hub repository.
        patterns: Glob patterns for the files that `converter` reads.
        format_version: Part of the cache key, so a new value causes a new conversion.
    """
    source_directory = find_local_path(model)
    if source_directory is None:
        _validate_repo_id(model)

    def populate_entry(entry_directory: Path, download_directory: Path) -> None:
        if source_directory is None:
            _download_to_directory(model, _list_matching_files(model, patterns), download_directory)
        try:
            with report_progress(f"Converting {model} (first use only)"):
                converter(source_directory or download_directory, entry_directory)
        except ModelError as error:
            raise ModelError(f"Cannot use {model}", error) from error
        except Exception as error:
            raise ModelError(f"Cannot convert {model} ({type(error).__name__})", error) from error

    source_key = [model] if source_directory is None else _get_fingerprint(source_directory, patterns)
    entry_name = _format_entry_name(Path(model).name, format_version, *source_key)
    return _get_or_create_entry(entry_name, populate_entry)


def _get_or_create_entry(entry_name: str, populate_entry: Callable[[Path, Path], None]) -> Path:
    entry_directory = get_cache_directory() / entry_name
    if entry_directory.exists():
        return entry_directory
    work_directory = entry_directory.parent / "unfinished"
    staging_directory = work_directory / entry_name
    download_directory = work_directory / f"{entry_name}.download"  # Kept on failure, so downloads resume.
    try:
        work_directory.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(work_directory / f"{entry_name}.lock"):
            if not entry_directory.exists():
                shutil.rmtree(staging_directory, ignore_errors=True)
                staging_directory.mkdir()
                populate_entry(staging_directory, download_directory)
                staging_directory.rename(entry_directory)
                shutil.rmtree(download_directory, ignore_errors=True)
    except OSError as error:
        raise ModelError(f"Cannot write to the model cache {entry_directory.parent}", error) from error
    return entry_directory


def _format_entry_name(prefix: str, *key_parts: str) -> str:
    return f"{prefix}-{hashlib.sha256(repr(key_parts).encode()).hexdigest()[:_DIGEST_LENGTH]}"


def _get_fingerprint(directory: Path, patterns: Sequence[str]) -> list[str]:
    paths = sorted(path for pattern in patterns for path in directory.glob(pattern))
    return [f"{path} {path.stat().st_size} {path.stat().st_mtime_ns}" for path in paths]


def _validate_repo_id(repo_id: str) -> None:
    if not _REPO_ID_PATTERN.fullmatch(repo_id):
        raise ModelError(f"{repo_id!r} is not a file, a directory or a hub name like owner/model")


def _list_matching_files(repo_id: str, patterns: Sequence[str]) -> list[str]:
    with _translate_hub_errors(repo_id):
        filenames = hub.list_repo_files(repo_id)
    return [
        filename
        for filename in filenames
        if "/" not in filename and any(fnmatchcase(filename, pattern) for pattern in patterns)
    ]


def _download_to_directory(repo_id: str, filenames: Sequence[str], directory: Path) -> None:
    # Sequential, because the hub client's parallel download blocks process exit until it completes.
    for filename in filenames:
        hub_path = f"{repo_id}/{filename}"
        with _translate_hub_errors(hub_path), _report_download(hub_path):
            hub.hf_hub_download(repo_id, filename, local_dir=directory)


def _report_download(hub_path: str) -> AbstractContextManager[None]:
    """Report progress unless the hub client draws its own progress bar, as it does on a terminal."""
    has_progress_bar = sys.stderr and sys.stderr.isatty() and not are_progress_bars_disabled()
    return nullcontext() if has_progress_bar else report_progress(f"Downloading {hub_path}")


@contextmanager
def _translate_hub_errors(hub_path: str) -> Iterator[None]:
    try:
        yield
    except hub_errors.GatedRepoError as error:
        raise ModelError(f"{hub_path} is gated: accept its terms on the hub and set HF_TOKEN") from error
    except Exception as error:
        cause: BaseException = error
        # The client reports some HTTP errors as connection failures, with the HTTP error as `__cause__`.
        if isinstance(error, hub_errors.LocalEntryNotFoundError) and error.__cause__:
            cause = error.__cause__
        status = cause.response.status_code if isinstance(cause, hub_errors.HfHubHTTPError) else None
        if status in _UNAVAILABLE_STATUSES:
            raise ModelError(
                f"{hub_path} is not a local path, and the hub lacks it or denies access (HTTP {status})"
            ) from error
        raise ModelError(f"Cannot download {hub_path}", cause) from error
