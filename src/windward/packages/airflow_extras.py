"""The providers and libraries that come with Airflow, and with each of its extras."""

PROVIDER_PREFIX = "apache-airflow-providers-"

#: Libraries that packages and DAG files import without requiring them, because Airflow requires them.
IMPLIED_LIBRARIES = """
    asgiref attrs cachetools colorlog deprecated dill httpx httpx2 importlib-metadata lazy-object-proxy methodtools
    pygtrie pyjwt python-slugify requests-toolbelt setproctitle structlog tabulate termcolor
"""
#: What Airflow also brings and Windward has not built in. These are added only where Airflow itself is required.
WITH_AIRFLOW = f"{PROVIDER_PREFIX}common-io"
WITH_AIRFLOW_2 = f"{WITH_AIRFLOW} {PROVIDER_PREFIX}ftp {PROVIDER_PREFIX}imap aiohttp flask"

#: The extras of Airflow 2.11 and 3.4 that each install the provider of the same name.
_PROVIDERS = """
    airbyte akeyless alibaba amazon anthropic apache-arrow apache-beam apache-cassandra apache-drill apache-druid
    apache-flink apache-hdfs apache-hive apache-iceberg apache-impala apache-kafka apache-kylin apache-livy apache-pig
    apache-pinot apache-spark apache-tinkerpop apprise arangodb asana atlassian-jira celery clickhousedb cloudant
    cncf-kubernetes cohere common-ai common-compat common-io common-messaging common-sql databricks datadog dbt-cloud
    dingding discord docker duckdb elasticsearch exasol facebook ftp git github google grpc hashicorp http ibm-db2
    ibm-mq imap influxdb informatica jdbc jenkins microsoft-azure microsoft-mssql microsoft-psrp microsoft-winrm modal
    mongo mysql neo4j odbc openai openfaas openlineage opensearch opsgenie oracle pagerduty papermill pgvector pinecone
    postgres presto qdrant redis salesforce samba segment sendgrid sftp singularity slack smtp snowflake sqlite ssh
    tableau tabular telegram teradata trino vertica vespa weaviate yandex ydb zendesk
"""
#: Other extras that install a provider, most of which are older names.
_OTHER_NAMES = {
    "aiobotocore": "amazon[aiobotocore]",
    "apache-webhdfs": "apache-hdfs",
    "aws": "amazon",
    "azure": "microsoft-azure",
    "cassandra": "apache-cassandra",
    "druid": "apache-druid",
    "gcp": "google",
    "gcp-api": "google",
    "hdfs": "apache-hdfs",
    "hive": "apache-hive",
    "jira": "atlassian-jira",
    "kubernetes": "cncf-kubernetes",
    "mssql": "microsoft-mssql",
    "pinot": "apache-pinot",
    "s3": "amazon",
    "spark": "apache-spark",
    "webhdfs": "apache-hdfs",
    "winrm": "microsoft-winrm",
}
_LIBRARIES = {
    "apache-atlas": "atlasclient",
    "atlas": "atlasclient",
    "cloudpickle": "cloudpickle",
    "graphviz": "graphviz",
    "kerberos": "pykerberos requests-kerberos thrift-sasl",
    "leveldb": "plyvel",
    "pandas": "pandas",
    "polars": "polars",
    "pydantic": "pydantic",
    "rabbitmq": "amqp",
    "s3fs": "s3fs",
    "sentry": "sentry-sdk",
    "standard": "",
    "statsd": "statsd",
    "uv": "uv",
    "virtualenv": "virtualenv",
}
_FOR_SERVERS = """
    amazon-aws-auth async cgroups crypto deprecated-api edge3 fab fab-oauth github-enterprise google-auth gunicorn
    keycloak ldap memray otel password saml
"""

#: The requirements of each extra that applies to Windward.
EXTRAS = {
    **{name: [PROVIDER_PREFIX + name] for name in _PROVIDERS.split()},
    **{name: [PROVIDER_PREFIX + provider] for name, provider in _OTHER_NAMES.items()},
    **{name: libraries.split() for name, libraries in _LIBRARIES.items()},
}
#: The extras that only Airflow's own servers and workers use.
SERVER_EXTRAS = frozenset(_FOR_SERVERS.split())
