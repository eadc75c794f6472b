"""What to write instead of an argument that Airflow or a provider has renamed or removed.

A successor is named only to a class that takes it, so one row serves every operator and hook that had the argument.
"""

from collections.abc import Collection

#: Each old argument, with the argument that has replaced it.
_SUCCESSORS = {
    # Airflow itself
    "xcom_push": "do_xcom_push",
    "xcom_push_flag": "do_xcom_push",
    "skip_exit_code": "skip_on_exit_code",
    "execution_date": "logical_date",
    "use_task_execution_day": "use_task_logical_date",
    "use_task_execution_date": "use_task_logical_date",
    # Amazon
    "await_result": "wait_for_completion",
    "aws_conn_id": "source_aws_conn_id",
    "bucket": "gcs_bucket",
    "max_tries": "max_polling_attempts",
    "overrides": "container_overrides",
    "region": "region_name",
    "s3_conn_id": "aws_conn_id",
    "waiter_check_interval_seconds": "waiter_delay",
    # Google
    "bigquery_conn_id": "gcp_conn_id",
    "body": "build",
    "dest_gcs_conn_id": "gcp_conn_id",
    "destination_bucket": "bucket_name",
    "destination_object": "object_name",
    "google_cloud_storage_conn_id": "gcp_conn_id",
    "job_id": "job_group_id",
    "location": "region",
    "name": "cluster_name",
    "project": "project_id",
    "subscription_project": "subscription_project_id",
    "topic_project": "project_id",
    # Others
    "channel": "channels",
    "col_blacklist": "excluded_columns",
    "http_conn_id": "slack_webhook_conn_id",
    "node_selectors": "node_selector",
    "slack_conn_id": "slack_webhook_conn_id",
    "ssh_hook": "sftp_hook",
    "volumes": "mounts",
}
#: Old arguments whose successor takes another value, each with the successor and what to give it.
_CHANGED = {
    "delegate_to": ("impersonation_chain", "the service account to act as"),
    "delimiter": ("match_glob", "a pattern such as '**/*.csv'"),
    "hook_params": ("region_name", "the region. `verify` and `botocore_config` take the other values"),
    "is_delete_operator_pod": ("on_finish_action", "'delete_pod' or 'keep_pod'"),
    "python_callable": ("conf", "the values for the other DAG's run"),
    "regional": ("location", "the name of the region"),
    "replica_cluster_id": ("replica_clusters", "a list of dicts that have an id and a zone"),
    "replica_cluster_zone": ("replica_clusters", "a list of dicts that have an id and a zone"),
    "resources": ("container_resources", "a V1ResourceRequirements"),
    "run_as_owner": ("proxy_user", "the user to run as"),
    "token": ("slack_conn_id", "a connection that has the token as its password"),
    "waiter_countdown": ("waiter_max_attempts", "the seconds divided by waiter_delay"),
    "webhook_token": ("slack_webhook_conn_id", "a connection that has the token as its password"),
    "api_group": ("application_file", "a manifest that has the apiVersion"),
    "api_version": ("application_file", "a manifest that has the apiVersion"),
    "watch": ("get_logs", "True to follow the logs"),
    "os_family": ("vm_sku", "an image, along with vm_publisher and vm_offer"),
    "os_version": ("vm_version", "the version of an image"),
}


def successor_of(name: str, accepted: Collection[str]) -> str | None:
    """Return the argument among `accepted` that has replaced `name`, if there is one."""
    candidates = [_CHANGED[name][0] if name in _CHANGED else _SUCCESSORS.get(name)]
    if name.endswith("_conn_id"):  # The operators of each database have given way to the common SQL ones.
        candidates.append("conn_id")
    return next((candidate for candidate in candidates if candidate in accepted), None)


def rename_advice(name: str, accepted: Collection[str]) -> str:
    """Return a sentence that names the argument to write instead of `name`, or an empty string."""
    if successor := successor_of(name, accepted):
        value = f", and give it {_CHANGED[name][1]}" if name in _CHANGED else ""
        return f"Write {successor}= instead{value}."
    return ""
