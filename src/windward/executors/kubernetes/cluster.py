"""A client for the Kubernetes API, limited to the pods of one namespace. Every call blocks."""

import contextlib
import json
import os
import re
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import kubernetes.dynamic
import urllib3

from windward.model.errors import WindwardError
from windward.protocol.pods import Manifest
from windward.settings.schema import KubernetesExecutor as Options

T = TypeVar("T")

#: The permissions on pods that the executor needs.
VERBS = ("create", "delete", "list", "watch")
CONNECT_SECONDS, REQUEST_SECONDS = 5, 35
#: How long the cluster is asked to keep a watch open, and how long a watch may send nothing before we close it.
WATCH_SECONDS, SILENCE_SECONDS = 50, 60
_PAGE = 500

#: The library's type annotations differ from one version to the next, and older versions have none.
_client: Any = kubernetes


class ClusterError(Exception):
    """A call to the Kubernetes API has failed."""

    def __init__(self, message: str, status: int = 0, reason: str = "") -> None:
        super().__init__(" ".join(message.split()))
        #: 0 if there was no answer.
        self.status = status
        #: The cluster's name for the kind of failure, such as `AlreadyExists` or `Conflict`.
        self.reason = reason

    @property
    def is_invalid(self) -> bool:
        """Whether the manifest itself is wrong. A policy or a webhook that denies it uses the same statuses."""
        return self.status in (400, 422) and " denied " not in str(self)

    @property
    def is_over_quota(self) -> bool:
        return self.status == 403 and "exceeded quota" in str(self)


class Cluster:
    """The pods of one namespace."""

    def __init__(self, options: Options) -> None:
        """Read the credentials, without connecting yet."""
        self.namespace, self._pods = options.namespace, f"/api/v1/namespaces/{options.namespace}/pods"
        if not re.fullmatch("[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", options.namespace):
            raise WindwardError(
                f"[kubernetes_executor] namespace is {options.namespace!r}. Use lower-case letters, digits and hyphens."
            )
        configuration = _configuration(options)
        configuration.retries = False  # The executor does the retrying, and reports why a task waits.
        configuration.connection_pool_maxsize = 16
        self.url: str = configuration.host
        # The typed client would reject fields from newer Kubernetes versions, and is slow to build its objects.
        self._api = _client.dynamic.DynamicClient(_client.client.ApiClient(configuration), discoverer=lambda *_: None)

    def is_allowed(self, verb: str) -> bool:
        """Return whether our account may use this verb on pods."""
        review = {"spec": {"resourceAttributes": {"namespace": self.namespace, "resource": "pods", "verb": verb}}}
        answer = self._call("POST", "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews", review)
        return bool(answer["status"]["allowed"])

    def create(self, pod: Manifest, *, dry_run: bool = False) -> None:
        """Create the pod, unless it exists already."""
        try:
            self._call("POST", self._pods, pod, fieldValidation="Strict", dryRun="All" if dry_run else None)
        except ClusterError as error:
            # Status 409 is not enough: a conflict over a quota update also returns 409, and creates no pod.
            if error.reason != "AlreadyExists":
                raise

    def delete(self, name: str) -> None:
        """Delete the pod, if it exists."""
        with _ignoring_status(404):
            self._call("DELETE", f"{self._pods}/{name}")

    def list_pods(self, selector: str, read: Callable[[Manifest], T]) -> tuple[list[T], str]:
        """Return what `read` makes of each pod, and the resource version from which to watch."""
        found, page_token = list[T](), None
        while True:
            page = self._call("GET", self._pods, labelSelector=selector, limit=_PAGE, **{"continue": page_token})
            found += map(read, page["items"])
            page_token = page["metadata"].get("continue")
            if not page_token:
                return found, page["metadata"]["resourceVersion"]

    def watch_pods(self, selector: str, version: str) -> Iterator[tuple[Manifest, bool]]:
        """Yield each pod that changes, and whether it is gone. When this ends, the caller must list the pods again."""
        query = {"labelSelector": selector, "resourceVersion": version, "watch": "true"}
        with _ignoring_status(410), _as_cluster_error(), contextlib.suppress(urllib3.exceptions.ReadTimeoutError):
            response = self._open("GET", self._pods, None, query | {"timeoutSeconds": WATCH_SECONDS}, SILENCE_SECONDS)
            with contextlib.closing(response):
                for event in map(json.loads, response):
                    if event["type"] == "ERROR":
                        raise ClusterError(event["object"].get("message", ""), event["object"].get("code", 0))
                    yield event["object"], event["type"] == "DELETED"

    def _call(self, method: str, path: str, body: Manifest | None = None, **query: Any) -> Any:
        with _as_cluster_error():
            return json.loads(self._open(method, path, body, query, REQUEST_SECONDS).data)

    def _open(self, method: str, path: str, body: Manifest | None, query: dict[str, Any], timeout: float) -> Any:
        return self._api.request(
            method,
            path,
            body,
            query_params=[(key, value) for key, value in query.items() if value is not None],
            content_type="application/json",
            serialize=False,
            _request_timeout=(CONNECT_SECONDS, timeout),
        )


def _configuration(options: Options) -> Any:
    configuration = _client.client.Configuration()
    path = options.config_file and os.path.expanduser(options.config_file)
    in_cluster = options.in_cluster
    if in_cluster is None:
        in_cluster = not (path or options.cluster_context)
    if in_cluster:
        try:
            _client.config.load_incluster_config(configuration)
        except (_client.config.ConfigException, OSError) as error:
            raise WindwardError(
                f"This server has no in-cluster service account ({str(error).rstrip('.')}). "
                "Outside a cluster, set [kubernetes_executor] config_file to a kubeconfig."
            ) from None
        return configuration
    try:
        if path:
            open(path, "rb").close()  # For a missing file, the client would only report "no configuration".
        _client.config.load_kube_config(path, options.cluster_context, configuration, persist_config=False)
    except Exception as error:  # The client does not validate the file, so it can raise anything.
        # A YAML error would quote the file, which has credentials.
        problem = str(error).partition("\n")[0] if isinstance(error, _client.config.ConfigException) else ""
        problem = getattr(error, "strerror", problem) or "It is not a kubeconfig"
        raise WindwardError(
            f"The kubeconfig {path or 'of this user'} cannot be used. {problem.rstrip('.')}. "
            "Check [kubernetes_executor] config_file and cluster_context."
        ) from None
    return configuration


@contextlib.contextmanager
def _ignoring_status(status: int) -> Iterator[None]:
    try:
        yield
    except ClusterError as error:
        if error.status != status:
            raise


@contextlib.contextmanager
def _as_cluster_error() -> Iterator[None]:
    try:
        yield
    except ClusterError:
        raise
    except _client.client.ApiException as error:
        message, reason = str(error.reason), ""
        with contextlib.suppress(ValueError, TypeError, KeyError):
            body = json.loads(error.body)
            message, reason = body["message"], body.get("reason", "")
        raise ClusterError(message, error.status or 0, reason) from None
    except (ValueError, KeyError, TypeError):
        raise ClusterError("the response is not from a Kubernetes API") from None
    except Exception as error:  # From the network, or from a plugin that fetches credentials.
        cause = getattr(error.__cause__, "strerror", None) or re.sub(r"<.*?>|\w+Connection\w*\(.*?\):", "", str(error))
        raise ClusterError(cause or type(error).__name__) from None
