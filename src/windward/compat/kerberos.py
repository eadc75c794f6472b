"""Kerberos principals and tickets, for the hooks of Spark and Hive. The settings are in `[kerberos]`."""

import logging
import re
import shlex
import socket
import subprocess
import sys
from collections.abc import Sequence

from windward.compat.provider_utils import get_hostname
from windward.sdk.configuration import conf

log = logging.getLogger("airflow.security.kerberos")

_ANY_ADDRESS = "0.0.0.0"


def get_kerberos_principal(principal: str | None) -> str:
    """Return the given principal, or else the configured one with this machine's name for `_HOST`."""
    return principal or str(conf.get("kerberos", "principal")).replace("_HOST", get_hostname())


def renew_from_kt(principal: str | None, keytab: str, exit_on_fail: bool = True) -> int:
    """Get a ticket with `kinit`, and return its exit status. With `exit_on_fail`, a failure exits instead."""
    command = [
        conf.get("kerberos", "kinit_path"),
        "-f" if conf.getboolean("kerberos", "forwardable") else "-F",
        "-a" if conf.getboolean("kerberos", "include_ip") else "-A",
    ]
    if conf.getboolean("kerberos", "include_renewal_lifetime", True):
        command += ["-r", f"{conf.getint('kerberos', 'reinit_frequency')}m"]
    command += ["-k", "-t", keytab, "-c", conf.get("kerberos", "ccache"), get_kerberos_principal(principal)]
    log.info("Getting a Kerberos ticket: %s", shlex.join(command))
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
    if done.returncode:
        log.error("kinit exited with status %s: %s", done.returncode, done.stdout.strip())
        if exit_on_fail:
            sys.exit(done.returncode)
    return done.returncode


def get_components(principal: str | None) -> list[str] | None:
    """Split `service/host@REALM` into its parts."""
    return re.split("[/@]", principal) if principal else None


def replace_hostname_pattern(components: Sequence[str], host: str | None = None) -> str:
    """Join the three parts of a principal, with `host` or this machine's name as the second."""
    if not host or host == _ANY_ADDRESS:
        host = get_hostname()
    return f"{components[0]}/{host.lower()}@{components[2]}"


def get_fqdn(hostname_or_ip: str | None = None) -> str:
    """Return the full name of a host, or of this machine. One that cannot be looked up is returned as it is."""
    try:
        name = socket.gethostbyaddr(hostname_or_ip)[0] if hostname_or_ip else "localhost"
    except OSError:
        return str(hostname_or_ip)
    return get_hostname() if name == "localhost" else name


def principal_from_username(username: str, realm: str | None) -> str:
    return f"{username}@{realm}" if realm and "@" not in username else username
