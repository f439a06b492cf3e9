"""The signed verdict of NVIDIA's remote attestation service."""

import hashlib
from typing import Any
from urllib.request import Request

from pydantic import TypeAdapter, ValidationError

from splitward.attestation.levels import Failed, Unchecked
from splitward.attestation.policy import Policy
from splitward.data.limits import load_json

_BUNDLE = TypeAdapter(tuple[tuple[str, str], dict[str, str]])
_DIGESTS = TypeAdapter(dict[str, tuple[str, tuple[str, str]]])
_ALGORITHM = "ES384"
_GPU = "x-nvidia-gpu-"
_CONFIRMED = (
    "arch-check",
    "attestation-report-parsed",
    "attestation-report-nonce-match",
    "attestation-report-signature-verified",
    "attestation-report-cert-chain-fwid-match",
    "driver-rim-signature-verified",
    "driver-rim-version-match",
    "driver-rim-measurements-available",
    "vbios-rim-signature-verified",
    "vbios-rim-version-match",
    "vbios-rim-measurements-available",
    "vbios-index-no-conflict",
)
OVERALL_CLAIMS = {"x-nvidia-ver": "3.0", "x-nvidia-overall-att-result": True}
DEVICE_CLAIMS = {"measres": "success", "secboot": True, "dbgstat": "disabled"} | {
    _GPU + name: True for name in _CONFIRMED
}
CHAINS = [f"{_GPU}{name}-cert-chain" for name in ("attestation-report", "driver-rim", "vbios-rim")]
CHAIN_CLAIMS = {"x-nvidia-cert-status": "valid", "x-nvidia-cert-ocsp-status": "good"}


def verify_token(bundle: object, nonce: bytes | None, policy: Policy, issuer: str) -> str:
    """`bundle` is [["JWT", overall token], {GPU: its token}]."""
    import jwt

    try:
        (_, overall_token), device_tokens = _BUNDLE.validate_python(bundle)
        tokens = [overall_token, *device_tokens.values()]
        headers = list(map(jwt.get_unverified_header, tokens))
        if any(header.get("alg") != _ALGORITHM for header in headers):
            raise Failed(f"not signed with {_ALGORITHM}: anyone can make a local verifier's token")
        keys = _keys(policy, issuer)
        overall, *devices = (
            jwt.decode(
                token,
                keys[header.get("kid")].key,
                [_ALGORITHM],
                issuer=issuer,
                options={"require": ["exp", "eat_nonce"]},
                leeway=60,
            )
            for token, header in zip(tokens, headers, strict=True)
        )
        digests = _DIGESTS.validate_python(overall.get("submods"))
    except ValidationError:
        raise Failed("this is not a bundle of an overall token and one for each GPU") from None
    except KeyError:
        raise Failed("signed with a key that is not one of NVIDIA's") from None
    except (jwt.PyJWTError, TypeError) as error:
        raise Failed(f"the token is not valid: {error}") from None
    stated = {name: digest for name, (_, (_, digest)) in digests.items()}
    found = {
        name: hashlib.sha256(each.encode()).hexdigest() for name, each in device_tokens.items()
    }
    if not found or stated != found:
        raise Failed("the GPUs' tokens are not those that the overall token lists")
    _require(overall, OVERALL_CLAIMS)
    for claims in devices:
        _require(claims, DEVICE_CLAIMS | {"eat_nonce": overall["eat_nonce"]})
        for chain in CHAINS:
            _require(claims.get(chain), CHAIN_CLAIMS)
    if nonce is None:
        raise Unchecked("NVIDIA signed it, but with no --nonce it may be an old one or another's")
    if str(overall["eat_nonce"]).lower() != nonce.hex():
        raise Failed("the token answers another nonce")
    return f"NVIDIA vouches for {', '.join(str(claims.get('hwmodel')) for claims in devices)}"


def _keys(policy: Policy, issuer: str) -> Any:
    import jwt

    served = policy.fetch("NVIDIA's signing keys", Request(f"{issuer}/.well-known/jwks.json"))
    try:
        return jwt.PyJWKSet(load_json(served)["keys"])
    except (jwt.PyJWTError, ValueError, KeyError, TypeError):
        raise Unchecked("the service's answer holds no signing keys") from None


def _require(claims: object, expected: dict[str, Any]) -> None:
    for name, value in expected.items():
        found = claims.get(name) if isinstance(claims, dict) else None
        if found != value:
            raise Failed(f"the token says {name} is {found!r}, and it must be {value!r}")
