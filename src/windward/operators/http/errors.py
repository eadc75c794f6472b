"""The exceptions of the HTTP provider."""

from windward.sdk.exceptions import AirflowException


class HttpErrorException(AirflowException):
    """The server answered with a status of 400 or more."""


class HttpMethodException(AirflowException):
    """`HttpAsyncHook` was given a method that it cannot send."""


class HttpSrvLookupException(AirflowException):
    """A connection's host could not be found from its SRV record."""
