"""Access tokens for SASL/OAUTHBEARER, for the clients that librdkafka's built-in providers do not cover."""

import base64
import json
import re
import ssl
import threading
import time
from collections.abc import Callable, Mapping
from http.client import HTTPException
from typing import NamedTuple
from urllib.error import HTTPError
from urllib.parse import urlencode
from urllib.request import Request, urlopen

import msgspec

from streamproc.errors import ConfigError, KafkaUnavailableError

MSK_IAM_METHOD = "aws_msk_iam"
METHOD_PROPERTY = "sasl.oauthbearer.method"
OPTIONS_PROPERTY = "sasl.oauthbearer.config"
UNSECURED_PROPERTY = "enable.sasl.oauthbearer.unsecure.jwt"
OIDC_PROPERTIES = (
    "sasl.oauthbearer.token.endpoint.url",
    "sasl.oauthbearer.client.id",
    "sasl.oauthbearer.client.secret",
)
SUPPORTED_PROPERTIES = (
    METHOD_PROPERTY,
    OPTIONS_PROPERTY,
    UNSECURED_PROPERTY,
    *OIDC_PROPERTIES,
    "sasl.oauthbearer.scope",
    "sasl.oauthbearer.extensions",
)

REQUEST_TIMEOUT_SECONDS = 10.0
MAX_RESPONSE_BYTES = 1 << 20
REFRESH_FRACTION = 0.8  # of a token's lifetime, as in librdkafka
_MSK_REGION = re.compile(r"\.kafka(?:-serverless)?\.([a-z0-9-]+)\.amazonaws\.com")


class AccessToken(NamedTuple):
    value: str
    expires_at: float  # Unix time

    def __repr__(self) -> str:
        return f"AccessToken(expires_at={self.expires_at}, ...)"


class _TokenResponse(msgspec.Struct):
    access_token: str
    expires_in: float = 0.0  # optional in RFC 6749; without it, the token is not cached


class TokenSource:
    """Fetches tokens by the method that the [kafka] properties select, and caches them. Thread-safe.

    Raises:
        ConfigError: The properties select no method, or lack one that the method requires.
    """

    def __init__(self, properties: Mapping[str, str]) -> None:
        self.extensions = _parse_pairs(properties.get("sasl.oauthbearer.extensions", ""))
        self._fetch_token = _select_method(properties)
        self._lock = threading.Lock()
        self._token: AccessToken | None = None
        self._refresh_at = 0.0

    def get_token(self) -> AccessToken:
        """Return an unexpired token.

        Raises:
            ConfigError: The credentials are missing or were rejected.
            KafkaUnavailableError: The token endpoint is unreachable or failed.
        """
        with self._lock:
            now = time.time()
            if self._token is None or now >= self._refresh_at:
                self._token = self._fetch_token()
                self._refresh_at = now + REFRESH_FRACTION * (self._token.expires_at - now)
            return self._token


def _select_method(properties: Mapping[str, str]) -> Callable[[], AccessToken]:
    method = properties.get(METHOD_PROPERTY, "default").lower()
    options = _parse_pairs(properties.get(OPTIONS_PROPERTY, ""))
    if method == "oidc":
        if missing := [name for name in OIDC_PROPERTIES if name not in properties]:
            raise ConfigError(f'"{METHOD_PROPERTY}" = "oidc" needs "{missing[0]}" under [kafka]')
        return lambda: _request_oidc_token(properties)
    if method == MSK_IAM_METHOD:
        match = _MSK_REGION.search(properties["bootstrap.servers"])
        if not (region := options.get("region") or (match and match[1])):
            raise ConfigError(
                '"bootstrap.servers" does not show the AWS region; '
                f'set "{OPTIONS_PROPERTY}" = "region=us-east-1" under [kafka], with your region'
            )
        return lambda: _sign_msk_token(region)
    if properties.get(UNSECURED_PROPERTY, "").lower() == "true" and "principal" in options:
        return lambda: _create_unsecured_token(options)
    raise ConfigError(f'OAUTHBEARER needs "{METHOD_PROPERTY}" under [kafka]: "oidc" or "{MSK_IAM_METHOD}"')


def _parse_pairs(text: str) -> dict[str, str]:
    """Parse `name=value` pairs that are separated by commas or spaces."""
    return dict(re.findall(r"([^\s,=]+)=([^\s,]*)", text))


def _request_oidc_token(properties: Mapping[str, str]) -> AccessToken:
    """Run the client credentials grant of RFC 6749, section 4.4."""
    url, client_id, client_secret = (properties[name] for name in OIDC_PROPERTIES)
    if not url.lower().startswith(("https://", "http://")) or "@" in url.split("/")[2]:
        raise ConfigError(f'"{OIDC_PROPERTIES[0]}" must have the form https://HOST/PATH, with no credentials')
    form = {"grant_type": "client_credentials"}
    if scope := properties.get("sasl.oauthbearer.scope"):
        form["scope"] = scope
    request = Request(url, urlencode(form).encode(), {"Accept": "application/json"})
    credentials = base64.b64encode(f"{client_id}:{client_secret}".encode()).decode()
    request.add_unredirected_header("Authorization", f"Basic {credentials}")
    try:
        context = ssl.create_default_context(
            cafile=properties.get("https.ca.location"), cadata=properties.get("https.ca.pem")
        )
        with urlopen(request, timeout=REQUEST_TIMEOUT_SECONDS, context=context) as response:
            body = msgspec.json.decode(response.read(MAX_RESPONSE_BYTES), type=_TokenResponse, strict=False)
    except HTTPError as error:
        error.close()
        raise (KafkaUnavailableError if error.code >= 500 else ConfigError)(
            f"the OAuth token endpoint returned HTTP {error.code}; "
            "check the endpoint URL, the client id, the client secret and the scope under [kafka]"
        ) from None
    except (OSError, HTTPException) as error:
        raise KafkaUnavailableError(
            f'cannot reach the OAuth token endpoint: {error}; check "{OIDC_PROPERTIES[0]}" under [kafka]'
        ) from None
    except msgspec.DecodeError:
        raise ConfigError(
            f'the OAuth token endpoint returned no access_token; check "{OIDC_PROPERTIES[0]}" under [kafka]'
        ) from None
    return AccessToken(body.access_token, time.time() + body.expires_in)


def _sign_msk_token(region: str) -> AccessToken:
    try:
        from aws_msk_iam_sasl_signer import MSKAuthTokenProvider
        from botocore.exceptions import BotoCoreError, ClientError
    except ImportError:
        raise ConfigError(
            f"{MSK_IAM_METHOD} needs the msk extra; run `pip install '.[msk]'` in the streamproc checkout"
        ) from None
    try:
        token, expires_at_ms = MSKAuthTokenProvider.generate_auth_token(region)
    except (BotoCoreError, ClientError) as error:
        raise ConfigError(
            f"cannot sign an MSK IAM token: {error}; provide AWS credentials as you would for the AWS CLI"
        ) from None
    return AccessToken(token, expires_at_ms / 1000)


def _create_unsecured_token(options: Mapping[str, str]) -> AccessToken:
    """Create the unsigned JWT that a development broker accepts, from the options that librdkafka reads."""
    now = time.time()
    expires_at = now + 3600
    claims = {options.get("principalClaimName", "sub"): options["principal"], "iat": now, "exp": expires_at}
    if scope := options.get("scope"):
        claims[options.get("scopeClaimName", "scope")] = scope
    parts = [base64.urlsafe_b64encode(json.dumps(part).encode()) for part in ({"alg": "none"}, claims)]
    return AccessToken(".".join(part.decode().rstrip("=") for part in parts) + ".", expires_at)
