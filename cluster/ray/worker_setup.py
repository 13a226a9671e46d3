"""What each process of a joined cluster does first, so that it reaches what the driver reaches and has files enough."""

import os
import resource
import sys
from collections.abc import Callable
from contextlib import suppress

from vitrail.cluster import storage
from vitrail.cluster.ray import open_files
from vitrail.cluster.ray.embedded import import_path

_FORWARDED = (
    *("AWS_", "GOOGLE_", "GCSFS_", "STORAGE_EMULATOR_HOST", "AZURE_", "FSSPEC_"),
    *("HF_", "NCCL_", "TORCH_NCCL_", "VITRAIL_"),
)
# The way to the credentials of the driver's own container. Elsewhere it leads nowhere, and hides the node's role.
_NEVER_FORWARDED = ("AWS_CONTAINER_",)
# These describe one machine, so a node's own value wins over the driver's.
_PER_NODE = (
    *("AWS_WEB_IDENTITY_", "AWS_ROLE_"),
    *("GOOGLE_APPLICATION_CREDENTIALS", "AZURE_FEDERATED_TOKEN_FILE"),
    *("NCCL_SOCKET_IFNAME", "NCCL_IB_HCA", "NCCL_TOPO_FILE"),
    *("HF_HOME", "HF_HUB_CACHE", "VITRAIL_CACHE"),
)
# These name a file, so they are of use only on a node that has it.
_FILES = (
    *("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "AWS_CA_BUNDLE", "AWS_WEB_IDENTITY_TOKEN_FILE"),
    *("GOOGLE_APPLICATION_CREDENTIALS", "AZURE_FEDERATED_TOKEN_FILE", "AZURE_CLIENT_CERTIFICATE_PATH"),
    *("HF_TOKEN_PATH", "NCCL_TOPO_FILE", "NCCL_CONF_FILE"),
)
_AWS_PROFILES = ("AWS_PROFILE", "AWS_DEFAULT_PROFILE")
_AWS_KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_AWS_EXTRAS = ("AWS_SECURITY_TOKEN", "AWS_CREDENTIAL_EXPIRATION")


def setup_hook() -> Callable[[], None]:
    """Return the function that each process runs first.

    Ray shows and logs a runtime environment's variables, so credentials travel inside this function.
    """
    variables = _forwarded_variables()
    per_node = {name for name in variables if name.startswith(_PER_NODE)}
    profiles = {name: variables.pop(name) for name in _AWS_PROFILES if variables.get(name)}
    profile_settings = _profile_settings() if profiles else {}
    # A node's own token would spoil the driver's keys.
    stale = ("AWS_SESSION_TOKEN", *_AWS_EXTRAS) if variables.get("AWS_ACCESS_KEY_ID") else ()
    folders, wanted_files = import_path(), open_files.WANTED

    def set_up() -> None:  # nested, so that it is pickled whole and runs on a node that has no Vitrail
        sys.path.extend(folder for folder in folders if folder not in sys.path)
        if sys.platform == "linux":
            for process in (os.getpid(), os.getppid()):  # the parent is the node's raylet
                with suppress(OSError):
                    soft, hard = resource.prlimit(process, resource.RLIMIT_NOFILE)
                    resource.prlimit(process, resource.RLIMIT_NOFILE, (max(soft, min(hard, wanted_files)), hard))
        for name in stale:
            os.environ.pop(name, None)
        for name, value in variables.items():
            is_missing_file = name in _FILES and os.path.isabs(value) and not os.path.exists(value)
            node_has_its_own = name in per_node and name in os.environ
            if not is_missing_file and not node_has_its_own:
                os.environ[name] = value
        if profiles:
            import botocore.session

            if set(profiles.values()).issubset(botocore.session.Session().available_profiles):
                os.environ.update(profiles)
            else:  # the node goes by its own credentials, to the store that the profile names
                os.environ.update({name: value for name, value in profile_settings.items() if name not in variables})

    return set_up


def _forwarded_variables() -> dict[str, str]:
    """Return the driver's variables, under the names that they have on a worker."""
    variables = {
        name: value
        for name, value in os.environ.items()
        if name.startswith(_FORWARDED) and not name.startswith(_NEVER_FORWARDED)
    }
    for name in _FILES:
        if os.path.isfile(path := os.path.expanduser(variables.get(name, ""))):
            variables[name] = os.path.abspath(path)  # a worker starts in another folder
    if variables.get("AWS_SESSION_TOKEN"):  # they expire, so they must not hide a node's role, which is renewed
        variables |= {storage.LENT + name: variables.pop(name, "") for name in _AWS_KEYS}
        variables = {name: value for name, value in variables.items() if name not in _AWS_EXTRAS}
    return variables


def _profile_settings() -> dict[str, str]:
    """Return the region and the endpoint of the driver's AWS profile, as variables."""
    import botocore.session
    from botocore.exceptions import ProfileNotFound

    session = botocore.session.Session()
    try:
        profile = session.get_scoped_config()
    except ProfileNotFound:  # a job that uses S3 has been told so already
        return {}
    s3 = session.full_config.get("services", {}).get(profile.get("services"), {}).get("s3", {})
    settings = {
        "AWS_DEFAULT_REGION": profile.get("region"),
        "AWS_ENDPOINT_URL": s3.get("endpoint_url") or profile.get("endpoint_url"),
    }
    return {name: value for name, value in settings.items() if value}
