"""The SASL and TLS properties of the [kafka] table. A property that would have no effect is an error."""

import ssl
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from streamproc.errors import ConfigError
from streamproc.kafka import oauth

PASSWORD_MECHANISMS = ("PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512")
MECHANISMS = (*PASSWORD_MECHANISMS, "OAUTHBEARER")
_PROTOCOLS = ("PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL")
_FILE_PROPERTIES = ("ssl.ca.location", "ssl.certificate.location", "ssl.key.location")

# The properties that `translate_security_properties` supports. librdkafka, and so the worker, supports more.
CLIENT_PROPERTIES = (
    "security.protocol",
    "sasl.mechanism",
    "sasl.username",
    "sasl.password",
    *oauth.SUPPORTED_PROPERTIES,
    *_FILE_PROPERTIES,
    "ssl.ca.pem",
    "ssl.key.password",
    "ssl.cipher.suites",
    "ssl.endpoint.identification.algorithm",
    "enable.ssl.certificate.verification",
)


class ClientSecurity(NamedTuple):
    """The security settings of a kafka-python client."""

    arguments: dict[str, Any]
    token_source: oauth.TokenSource | None


def validate_security_properties(properties: dict[str, Any]) -> dict[str, Any]:
    """Return `properties` with the SASL mechanism in upper case.

    Raises:
        ConfigError: A property is missing, invalid or without effect. The message never includes a secret.
    """
    if "@" in str(properties["bootstrap.servers"]):
        raise ConfigError('"bootstrap.servers" takes only host:port; use "sasl.username" and "sasl.password"')
    protocol = _get_protocol(properties)
    if protocol not in _PROTOCOLS:
        raise ConfigError(f'"security.protocol" under [kafka] must be one of {", ".join(_PROTOCOLS)}')
    for name in properties:
        if (layer := _get_security_layer(name)) and layer not in protocol:
            raise ConfigError(
                f'"{name}" under [kafka] has no effect while "security.protocol" is {protocol}; '
                f"set that to {'SSL or SASL_SSL' if layer == 'SSL' else 'SASL_SSL'}, or remove the property"
            )
    for name in _FILE_PROPERTIES:
        if (path := properties.get(name, "probe")) != "probe" and not Path(str(path)).exists():
            raise ConfigError(f'"{name}" under [kafka] names no file; give the path of a PEM file')
    if "SASL" not in protocol:
        return properties
    mechanism = str(properties.get("sasl.mechanism", "")).upper()
    if not mechanism:
        raise ConfigError(f'{protocol} needs "sasl.mechanism" under [kafka]: one of {", ".join(MECHANISMS)}')
    if mechanism in PASSWORD_MECHANISMS and not {"sasl.username", "sasl.password"} <= properties.keys():
        raise ConfigError(
            f'{mechanism} needs "sasl.username" and "sasl.password" under [kafka], '
            "or STREAMPROC_KAFKA_SASL_USERNAME and STREAMPROC_KAFKA_SASL_PASSWORD"
        )
    if mechanism != "OAUTHBEARER" and (unused := [name for name in properties if "oauthbearer" in name]):
        raise ConfigError(
            f'"{unused[0]}" under [kafka] has no effect while "sasl.mechanism" is {mechanism}; '
            "set that to OAUTHBEARER, or remove the property"
        )
    return properties | {"sasl.mechanism": mechanism}


def build_librdkafka_properties(properties: dict[str, Any]) -> dict[str, Any]:
    """Validate `properties`, and add a token callback unless librdkafka has the OAUTHBEARER method built in.

    Raises:
        ConfigError: A property is invalid, or no token can be created.
    """
    properties = validate_security_properties(properties)
    if (
        properties.get("sasl.mechanism") != "OAUTHBEARER"
        or str(properties.get(oauth.METHOD_PROPERTY)).lower() == "oidc"
        or str(properties.get(oauth.UNSECURED_PROPERTY)).lower() == "true"
    ):
        return properties
    token_source = oauth.TokenSource(_convert_to_text(properties))
    token_source.get_token()  # librdkafka would report a failure in the callback only as a timeout
    properties.pop(oauth.METHOD_PROPERTY)
    return properties | {"oauth_cb": lambda _options: tuple(token_source.get_token())}


def translate_security_properties(properties: dict[str, Any]) -> ClientSecurity:
    """Return the kafka-python settings that give the same protection as the librdkafka `properties`.

    Raises:
        ConfigError: A property is invalid, or has no equivalent in kafka-python.
    """
    values = _convert_to_text(validate_security_properties(properties))
    unsupported = [
        f'"{name}"' for name in values if _get_security_layer(name) and name not in CLIENT_PROPERTIES
    ]
    mechanism = values.get("sasl.mechanism")
    if mechanism and mechanism not in MECHANISMS:
        unsupported.insert(0, f"the SASL mechanism {mechanism}")
    if unsupported:
        raise ConfigError(
            f"this command does not support {unsupported[0]} under [kafka], and will not connect without it. "
            f"It supports {', '.join(MECHANISMS)}, and these properties: {', '.join(CLIENT_PROPERTIES)}"
        )
    protocol = _get_protocol(values)
    arguments: dict[str, Any] = {"security_protocol": protocol, "sasl_mechanism": mechanism}
    if mechanism in PASSWORD_MECHANISMS:
        arguments["sasl_plain_username"] = values["sasl.username"]
        arguments["sasl_plain_password"] = values["sasl.password"]
    if "SSL" in protocol:
        try:
            arguments["ssl_context"] = _create_ssl_context(values)
        except (OSError, ValueError) as error:
            raise ConfigError(
                f"the TLS settings under [kafka] cannot be used: {error}. "
                'Check that the files are PEM and readable, and "ssl.key.password" if the key has one'
            ) from None
    return ClientSecurity(arguments, oauth.TokenSource(values) if mechanism == "OAUTHBEARER" else None)


def _convert_to_text(properties: Mapping[str, object]) -> dict[str, str]:
    return {name: str(value) for name, value in properties.items()}


def _get_protocol(properties: Mapping[str, object]) -> str:
    return str(properties.get("security.protocol", "plaintext")).upper()


def _get_security_layer(name: str) -> str | None:
    return next((word.upper() for word in name.split(".") if word in ("ssl", "sasl")), None)


def _create_ssl_context(properties: dict[str, str]) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    ca_location = properties.get("ssl.ca.location", "probe")
    if "ssl.ca.pem" in properties:
        context.load_verify_locations(cadata=properties["ssl.ca.pem"])
    elif ca_location == "probe":
        context.load_default_certs()
    if ca_location != "probe":
        context.load_verify_locations(
            *((None, ca_location) if Path(ca_location).is_dir() else (ca_location,))
        )
    if "ssl.certificate.location" in properties:
        # With a password of None, OpenSSL would prompt for one.
        key, password = properties.get("ssl.key.location"), properties.get("ssl.key.password", "")
        context.load_cert_chain(properties["ssl.certificate.location"], key, password)
    elif "ssl.key.location" in properties:
        raise ConfigError('"ssl.key.location" under [kafka] needs "ssl.certificate.location" too')
    if "ssl.cipher.suites" in properties:
        context.set_ciphers(properties["ssl.cipher.suites"])
    if properties.get("ssl.endpoint.identification.algorithm", "https").lower() == "none":
        context.check_hostname = False
    if properties.get("enable.ssl.certificate.verification", "true").lower() in ("false", "f", "0"):
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context
