"""The fields of `spec.gateway`."""

# pydantic copies a mutable default for each instance.
# ruff: noqa: RUF012

import ipaddress
import re
from typing import Annotated, Literal

from pydantic import Field

from quartet_operator.spec.base import DNS_LABEL_PATTERN, Count, ObjectName, SchemaObject
from quartet_operator.spec.callers import CallerList
from quartet_operator.spec.duration import Duration
from quartet_operator.spec.pod_groups import PodGroupSpec, ScalingBounds, bounded_or_external
from quartet_operator.spec.quantity import Bytes
from quartet_operator.spec.rules import Rule, matching
from quartet_server.contract.limits import DEFAULT_LIMITS
from quartet_server.contract.settings import HOLD_SECONDS

_HOST_PATTERN = rf"(\*\.)?({DNS_LABEL_PATTERN}\.)*[a-z]([-a-z0-9]*[a-z0-9])?"


def _network_pattern() -> str:
    """The regex of an IP address or a CIDR block, by the grammar of RFC 3986. CEL has `isIP` only from 1.31 on."""
    octet = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
    ipv4 = rf"({octet}\.){{3}}{octet}"
    group = "[0-9a-fA-F]{1,4}"

    def gap_after(most_groups: int) -> str:
        return f"(({group}:){{0,{most_groups - 1}}}{group})?::" if most_groups else "::"

    # An address has eight groups, of which `::` stands for at least one. The last two may be written as in IPv4.
    first_six = [f"({group}:){{6}}", *(f"{gap_after(most)}({group}:){{{5 - most}}}" for most in range(6))]
    ipv6 = f"({'|'.join(first_six)})({group}:{group}|{ipv4})|{gap_after(6)}{group}|{gap_after(7)}"
    return f"{ipv4}(/(3[0-2]|[12]?[0-9]))?|({ipv6})(/(12[0-8]|1[01][0-9]|[1-9]?[0-9]))?"


class GatewayServiceSpec(SchemaObject):
    """The settings of the Service that clients call."""

    type: Literal["ClusterIP", "NodePort", "LoadBalancer"] = "ClusterIP"
    """Sets the Service's type."""
    annotations: dict[str, str] = {}
    """These annotations are added to the Service."""


class RequestLimitsSpec(SchemaObject):
    """The most that one request may ask for."""

    body_size: Bytes = f"{DEFAULT_LIMITS.body_bytes >> 20}Mi"
    """Limits the size of a request's body, together with the files that it names by URL."""
    json_depth: Annotated[int, Field(ge=8, le=200)] = DEFAULT_LIMITS.json_depth
    """Limits the levels of nesting in a JSON body."""
    media_items: Annotated[int, Field(ge=0, le=4096)] = DEFAULT_LIMITS.media_items
    """Limits the number of images, recordings and videos in a chat request."""
    image_pixels: Count = DEFAULT_LIMITS.image_pixels
    """Limits the pixels of one image, or of one frame of a video, as its file's header gives them."""
    video_frames: Annotated[int, Field(ge=4, le=4096)] = DEFAULT_LIMITS.video_frames
    """Limits the frames that are sampled from one video. A longer video is sampled more thinly."""
    video_megapixels: Count = DEFAULT_LIMITS.video_megapixels
    """Limits the frames that must be decoded to reach a video's sampled ones, times their millions of pixels."""
    audio_seconds: Count = DEFAULT_LIMITS.audio_seconds
    """Limits the decoded length, in seconds, of a recording in a chat request."""
    transcription_seconds: Count = DEFAULT_LIMITS.transcription_seconds
    """Limits the length, in seconds, of a recording to transcribe or translate. Memory use does not grow with that
    length."""
    schema_size: Bytes = f"{DEFAULT_LIMITS.schema_bytes >> 10}Ki"
    """Limits the size of a request's `tools` and `response_format` together, measured as compact JSON."""
    speech_characters: Count = DEFAULT_LIMITS.speech_characters
    """Limits the characters in the input of a text-to-speech request."""
    choices: Annotated[int, Field(ge=1, le=4096)] = DEFAULT_LIMITS.choices
    """Limits the number of answers to one request, which is `n` times the number of prompts."""
    fetch_timeout: Duration = f"{DEFAULT_LIMITS.fetch_seconds}s"
    """Limits the time to fetch one file by URL, redirects included."""
    fetch_redirects: Annotated[int, Field(ge=0, le=20)] = DEFAULT_LIMITS.fetch_redirects
    """Limits the number of redirects that one fetch follows."""
    session_duration: Duration = f"{DEFAULT_LIMITS.session_seconds // 60}m"
    """Limits the length of a [Realtime](realtime.md) session."""
    session_idle_timeout: Duration = f"{DEFAULT_LIMITS.session_idle_seconds // 60}m"
    """A Realtime session is closed when it has had no speech, no answer and no event but silence for this long."""


def _is_host_or_network(text: str) -> bool:
    if re.fullmatch(_HOST_PATTERN, text):
        return True
    try:
        ipaddress.ip_network(text, strict=False)
    except ValueError:
        return False
    return True


MediaHost = Annotated[
    str,
    Field(max_length=253),
    Rule(
        "must be a host's name in lower case, *.domain, an address or a CIDR block, with no scheme or port",
        f"self.matches(r'^({_HOST_PATTERN}|{_network_pattern()})$')",
        _is_host_or_network,
    ),
]


Origin = Annotated[
    str,
    Field(max_length=300),
    matching(
        r"\*|[a-z][-a-z0-9+.]*://([-a-z0-9._]+|\[[0-9a-f:]+\])(:[0-9]+)?",
        "must be * or scheme://host[:port] in lower case, with no path and no slash at its end",
    ),
]


class GatewayAutoscalingSpec(ScalingBounds):
    """The bounds and the target by which the gateway is scaled. It has a pod at all times, to take requests."""

    target_requests: Count = 128
    """The gateway is scaled so that each pod has about this many requests open."""


GatewayAutoscaling = Annotated[GatewayAutoscalingSpec, bounded_or_external(GatewayAutoscalingSpec, "target_requests")]


class GatewaySpec(PodGroupSpec):
    """The fields of the gateway's pods."""

    autoscaling: GatewayAutoscaling | None = None
    """Scales the gateway with its load, in place of a fixed `replicas`."""
    api_key_secret: ObjectName | None = None
    """Names a Secret of API keys for authentication: each line of each of its values is one key. By default the gateway
    asks for no key."""
    callers: CallerList = []
    """Gives limits, models and a priority to callers, each of whom is an entry of `apiKeySecret`. An entry that is not
    listed has no limits. Gateways follow a change without restarting."""
    isolate_caches: bool = False
    """Keeps each caller's cached prefixes and embeddings from all other callers."""
    hold_timeout: Duration = f"{HOLD_SECONDS // 60}m"
    """A request waits at most this long for a cold start: for a role that has no pod, or for a model's first load."""
    limits: RequestLimitsSpec = RequestLimitsSpec()
    """Limits what one request may ask for."""
    fetch_media: bool = True
    """Lets the gateway fetch the files that requests name by an http or https URL."""
    allowed_media_hosts: Annotated[list[MediaHost], Field(max_length=64)] = []
    """Lists the host names, `*.domains`, IP addresses and CIDR blocks that media may be fetched from although they are
    not public."""
    allowed_origins: Annotated[list[Origin], Field(max_length=64)] = []
    """Lists the origins whose web pages may call the gateway (CORS), such as `https://app.example`, or `*` for all."""
    service: GatewayServiceSpec = GatewayServiceSpec()
    """Configures the Service that clients call. The Service has the resource's name, and listens on port 80."""

    @property
    def field_that_needs_callers(self) -> str | None:
        """The first field that is set, of those that would do nothing without named keys."""
        return "callers" if self.callers else "isolateCaches" if self.isolate_caches else None
