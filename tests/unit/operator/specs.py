"""Resources for tests, and the wrong ones that the API server and the commands must both refuse."""

from pathlib import Path
from typing import Any, NamedTuple

REPOSITORY = Path(__file__).parents[3]
EXAMPLES = sorted((REPOSITORY / "examples").glob("*.yaml"))

MODEL = {"name": "chat", "uri": "hf://org/chat"}


def resource(name: str = "demo", **spec: Any) -> dict[str, Any]:
    """A ModelDeployment with one model, and these fields in its spec."""
    return {
        "apiVersion": "quartet.dev/v1alpha1",
        "kind": "ModelDeployment",
        "metadata": {"name": name},
        "spec": {"models": [MODEL], **spec},
    }


def with_model(**fields: Any) -> dict[str, Any]:
    """A ModelDeployment whose one model has these fields."""
    return resource(models=[MODEL | fields])


def alias(*targets: dict[str, Any], name: str = "default") -> dict[str, Any]:
    return {"name": name, "to": list(targets)}


class Bad(NamedTuple):
    """A resource that must be refused, and what the refusal must say."""

    resource: dict[str, Any]
    field: str
    reason: str
    """A regex for part of the message. Where the API server has its own words, they follow a `|`."""


_NAME_REASON = "at most 50 of a-z, 0-9 and -"
_QUANTITY_REASON = "must be a whole number, or a quantity|should match"

BAD_SPECS = {
    "name with a dot": Bad(resource("qwen2.5"), "metadata.name", _NAME_REASON),
    "name that starts with a digit": Bad(resource("7b"), "metadata.name", _NAME_REASON),
    "name too long": Bad(resource("a" * 51), "metadata.name", _NAME_REASON),
    "name of another's child": Bad(resource("demo-decode-pods"), "metadata.name", "must not end in"),
    "no spec": Bad({key: value for key, value in resource().items() if key != "spec"}, "spec", "required|Required"),
    "no models": Bad(resource(models=None), "spec.models", "required|Required"),
    "empty models": Bad(resource(models=[]), "spec.models", "at least 1 item"),
    "too many models": Bad(
        resource(models=[{"uri": f"hf://org/m{i}"} for i in range(65)]), "spec.models", "at most 64 items"
    ),
    "no uri": Bad(resource(models=[{"name": "chat"}]), "spec.models[0].uri", "required|Required"),
    "uri with no scheme": Bad(with_model(uri="org/chat"), "spec.models[0].uri", "must be hf://repo"),
    "uri with no scheme and no name": Bad(
        resource(models=[{"uri": "org/chat"}]),
        "spec.models[0].uri",
        "must be hf://repo",
    ),
    "transcriber with no scheme": Bad(
        resource(models=[MODEL | {"transcribeWith": "org/ears", "speakWith": "org/ears"}, {"uri": "org/ears"}]),
        "spec.models[1].uri",
        "must be hf://repo",
    ),
    "uri of a web page": Bad(with_model(uri="https://example.com/org/chat"), "spec.models[0].uri", "must be hf://repo"),
    "uri with an empty step": Bad(with_model(uri="hf://org//chat"), "spec.models[0].uri", "must be hf://repo"),
    "uri with an empty revision": Bad(with_model(uri="hf://org/chat@"), "spec.models[0].uri", "must be hf://repo"),
    "uri that ends in a newline": Bad(with_model(uri="hf://org/chat\n"), "spec.models[0].uri", "must be hf://repo"),
    "uri that leaves its claim": Bad(with_model(uri="pvc://models/a/../.."), "spec.models[0].uri", "must not contain"),
    "same name": Bad(resource(models=[MODEL, MODEL | {"uri": "hf://org/other"}]), "spec.models", "the same name"),
    "same default name": Bad(
        resource(models=[{"uri": "hf://org/a@v1"}, {"name": "org/a", "uri": "hf://org/b"}]),
        "spec.models",
        "the same name",
    ),
    "unknown transcriber": Bad(with_model(transcribeWith="whisper"), "spec.models", "transcribeWith must name another"),
    "own transcriber": Bad(with_model(transcribeWith="chat"), "spec.models", "transcribeWith must name another"),
    "unknown voice": Bad(with_model(speakWith="voice"), "spec.models", "speakWith must name another"),
    "media host as a URL": Bad(
        resource(gateway={"allowedMediaHosts": ["http://store:9000"]}), "spec.gateway.allowedMediaHosts[0]", "no scheme"
    ),
    "a store's password": Bad(
        resource(storage={"s3": {"endpoint": "https://a:b@c"}}), "spec.storage.s3.endpoint", "password"
    ),
    "an image with no registry": Bad(with_model(uri="oci://chat:v1"), "spec.models[0].uri", "oci://registry/name:tag"),
    "an adapter with no name": Bad(
        with_model(adapters=[{"uri": "hf://org/lora"}]), "spec.models[0].adapters[0].name", "required|Required"
    ),
    "an adapter with no scheme": Bad(
        with_model(adapters=[{"name": "a", "uri": "org/lora"}]), "spec.models[0].adapters[0].uri", "must be hf://repo"
    ),
    "an adapter with an empty step": Bad(
        with_model(adapters=[{"name": "a", "uri": "hf://org//lora"}]),
        "spec.models[0].adapters[0].uri",
        "must be hf://repo|should match",
    ),
    "an alias twice": Bad(resource(aliases=[alias({"model": "chat"})] * 2), "spec.aliases", "same name"),
    "an alias with no target": Bad(resource(aliases=[alias()]), "spec.aliases[0].to", "at least 1 item"),
    "no weight above zero": Bad(
        resource(aliases=[alias({"model": "chat", "weight": 0})]), "spec.aliases[0].to", "every weight is 0"
    ),
    "a key for the resource itself": Bad(
        resource(aliases=[alias({"model": "chat", "keySecret": "key"})]), "spec.aliases[0].to[0]", "`deployment`"
    ),
    "a target in another namespace": Bad(
        resource(aliases=[alias({"model": "chat", "deployment": "stable.other"})]),
        "spec.aliases[0].to[0].deployment",
        "name of a ModelDeployment",
    ),
    "ranks that pods cannot share equally": Bad(
        resource(decode={"nodes": 2, "tensorParallel": 3}), "spec.decode", "nodes must divide"
    ),
    "groups under an external autoscaler": Bad(
        resource(prefill={"nodes": 2, "tensorParallel": 2, "autoscaling": {"external": True}}),
        "spec.prefill",
        "cannot go with nodes",
    ),
    "no nodes": Bad(resource(decode={"nodes": 0}), "spec.decode.nodes", "greater than or equal to 1"),
    "a caller twice": Bad(resource(gateway={"callers": [{"name": "a"}] * 2}), "spec.gateway.callers", "same name"),
    "a caller with a space": Bad(
        resource(gateway={"callers": [{"name": "a b"}]}), "spec.gateway.callers[0].name", "entry"
    ),
    "origin with a path": Bad(
        resource(gateway={"allowedOrigins": ["https://app.example/"]}), "spec.gateway.allowedOrigins[0]", "no path"
    ),
    "body size in MB": Bad(
        resource(gateway={"limits": {"bodySize": "5MB"}}), "spec.gateway.limits.bodySize", "512Mi|should match"
    ),
    "unknown dtype": Bad(with_model(dtype="half"), "spec.models[0].dtype", "bfloat16"),
    "unknown detail": Bad(with_model(imageDetail="medium"), "spec.models[0].imageDetail", "high"),
    "no context": Bad(with_model(maxContext=0), "spec.models[0].maxContext", "greater than or equal to 1"),
    "cache in GB": Bad(with_model(kvCache={"size": "2GB"}), "spec.models[0].kvCache.size", "512Mi|should match"),
    "cache in thousandths": Bad(
        with_model(kvCache={"size": "512m"}), "spec.models[0].kvCache.size", "512Mi|should match"
    ),
    "empty cache": Bad(with_model(kvCache={"size": 0}), "spec.models[0].kvCache.size", "above zero|greater than"),
    "unknown device": Bad(resource(device="gpu"), "spec.device", "cuda"),
    "bare resource name": Bad(resource(gpuResourceName="gpu"), "spec.gpuResourceName", "such as nvidia.com/gpu"),
    "misspelt role": Bad(resource(decoder={"replicas": 1}), "spec.decoder", "unknown field"),
    "misspelt field": Bad(resource(decode={"replica": 2}), "spec.decode.replica", "unknown field"),
    "snake case": Bad(resource(decode={"max_batch_size": 2}), "spec.decode.max_batch_size", "unknown field"),
    "dtype on decode": Bad(resource(decode={"dtype": "float16"}), "spec.decode.dtype", "unknown field"),
    "role as a number": Bad(resource(decode=2), "spec.decode", "must be a mapping|must be of type object"),
    "no replicas": Bad(resource(decode={"replicas": 0}), "spec.decode.replicas", "greater than or equal to 1"),
    "quoted number": Bad(resource(decode={"replicas": "2"}), "spec.decode.replicas", "integer"),
    "no ranks": Bad(resource(audio={"tensorParallel": 0}), "spec.audio.tensorParallel", "greater than or equal to 1"),
    "GPU limit": Bad(
        resource(decode={"resources": {"limits": {"nvidia.com/gpu": 1}}}),
        "spec.decode.resources.limits",
        "GPUs follow from dataParallel and tensorParallel",
    ),
    "memory in GB": Bad(
        resource(prefill={"resources": {"limits": {"memory": "2GB"}}}),
        "spec.prefill.resources.limits.memory",
        _QUANTITY_REASON,
    ),
    "limit in GB beside a request": Bad(
        resource(decode={"resources": {"requests": {"memory": "1Gi"}, "limits": {"memory": "2GB"}}}),
        "spec.decode.resources.limits.memory",
        _QUANTITY_REASON,
    ),
    "fraction of a CPU": Bad(
        resource(decode={"resources": {"requests": {"cpu": 0.5}}}),
        "spec.decode.resources.requests.cpu",
        "'0.5' or 500m",
    ),
    "request above its limit": Bad(
        resource(gateway={"resources": {"requests": {"cpu": 2}, "limits": {"cpu": "1500m"}}}),
        "spec.gateway.resources",
        "a request is above its limit",
    ),
    "pod field outside spec": Bad(
        resource(podTemplate={"nodeSelector": {"a": "b"}}), "spec.podTemplate.nodeSelector", "unknown field"
    ),
    "unknown Service type": Bad(
        resource(gateway={"service": {"type": "Ingress"}}), "spec.gateway.service.type", "LoadBalancer"
    ),
    "endpoint with no scheme": Bad(resource(hub={"endpoint": "example.com"}), "spec.hub.endpoint", "http or https URL"),
    "watermarks the wrong way round": Bad(resource(memory={"highWatermark": 0.5}), "spec.memory", "must be below"),
    "watermark in percent": Bad(resource(memory={"highWatermark": 90}), "spec.memory.highWatermark", "0.95"),
    "duration with no unit": Bad(resource(memory={"minResidency": "30"}), "spec.memory.minResidency", "such as 90s"),
    "duration of zero": Bad(resource(decode={"stallTimeout": "0s"}), "spec.decode.stallTimeout", "above zero"),
    "autoscaling with no limit": Bad(
        resource(decode={"autoscaling": {"minReplicas": 0}}), "spec.decode.autoscaling", "maxReplicas"
    ),
    "external with a limit": Bad(
        resource(audio={"autoscaling": {"external": True, "maxReplicas": 2}}), "spec.audio.autoscaling", "nothing else"
    ),
    "replicas and autoscaling": Bad(
        resource(decode={"replicas": 2, "autoscaling": {"maxReplicas": 3}}), "spec.decode", "either replicas or"
    ),
    "gateway that scales to zero": Bad(
        resource(gateway={"autoscaling": {"minReplicas": 0, "maxReplicas": 2}}),
        "spec.gateway.autoscaling.minReplicas",
        "greater than or equal to 1",
    ),
    "gateway bounds the wrong way round": Bad(
        resource(gateway={"autoscaling": {"minReplicas": 3, "maxReplicas": 2}}), "spec.gateway.autoscaling", "at least"
    ),
    "gateway replicas and autoscaling": Bad(
        resource(gateway={"replicas": 2, "autoscaling": {"maxReplicas": 3}}), "spec.gateway", "either replicas or"
    ),
    "unknown quantization": Bad(with_model(quantization="int2"), "spec.models[0].quantization", "int8"),
    "an encoder in int4": Bad(resource(visual={"quantization": "int4"}), "spec.visual.quantization", "int8"),
    "unknown task": Bad(with_model(task="embedding"), "spec.models[0].task", "rerank"),
    "segments outside decode": Bad(
        resource(prefill={"segmentTokens": 9}), "spec.prefill.segmentTokens", "unknown field"
    ),
    "token in place of its Secret": Bad(
        resource(hub={"tokenSecret": "hf_Abc"}), "spec.hub.tokenSecret", "the name of an object"
    ),
}

GOOD_SPECS = {
    "least": resource(models=[{"uri": "hf://gpt2"}]),
    "longest name": resource("a" * 50),
    "name that ends in a role": resource("qwen2-audio"),
    "most models": resource(
        models=[
            {"uri": f"hf://{'o' * 40}/{'m' * 60}{i}@main", "transcribeWith": "chat", "speakWith": "chat"}
            for i in range(63)
        ]
        + [MODEL]
    ),
    "transcriber by its default name": resource(
        models=[MODEL | {"transcribeWith": "org/ears"}, {"uri": "hf://org/ears@refs/pr/1"}]
    ),
    "empty and null fields": resource(visual=None, audio={}, decode={"replicas": None}),
    "quantities": resource(
        models=[MODEL | {"kvCache": {"size": "0.5Gi"}}],
        decode={"resources": {"requests": {"cpu": "500m", "memory": 1024}, "limits": {"cpu": 1, "memory": "1Ki"}}},
    ),
    "durations": resource(memory={"minResidency": "1m0s", "idleUnloadAfter": "2h30m"}),
    "caches of zero": resource(models=[MODEL | {"kvCache": {"prefixSize": 0}}], visual={"embeddingCacheSize": "0"}),
    "most aliases": resource(
        aliases=[alias({"model": "chat"}, name=f"{'a' * 60}{number}") for number in range(256)],
    ),
    "most adapters": with_model(
        adapters=[{"name": f"a{number}", "uri": f"hf://org/a{number}"} for number in range(256)]
    ),
    "stores": resource(
        models=[
            {"uri": "s3://bucket/a folder/v=2/@again"},
            {"uri": "oci://registry.local:5000/team/chat:v1/chat.gguf"},
            {"uri": f"oci://ghcr.io/chat@sha256:{'0' * 64}"},
        ],
        storage={"s3": {"endpoint": "http://store:9000"}, "oci": {"plainHttp": ["registry.local:5000"]}},
    ),
    "callers": resource(gateway={"apiKeySecret": "keys", "callers": [{"name": "A_b.c", "models": []}, {"name": "b"}]}),
    "origins": resource(gateway={"allowedOrigins": ["*", "https://app.example", "http://[::1]:3000", "tauri://host"]}),
    "defaults": resource(
        models=[{**MODEL, "defaults": {"sampling": "checkpoint", "chatTemplateKwargs": {"a": False, "b": {"c": [1]}}}}]
    ),
    "media hosts": resource(gateway={"allowedMediaHosts": ["store", "*.team.svc", "10.0.0.0/8", "fd00::1"]}),
    "suspended": resource(suspend=True, gateway={"autoscaling": {"minReplicas": 1, "maxReplicas": 4}}),
    "gateway under an HPA": resource(gateway={"autoscaling": {"external": True}}),
    "one voice": with_model(uri="hf://org/voices/en/amy.onnx@main"),
    "whole claim": with_model(uri="pvc://my.models"),
}

ADDRESSES = ["0.0.0.0/0", "10.1.2.3/8", "255.255.255.255/32", "::", "::/0", "::1", "FD00::/8", "1:2:3:4:5:6:7:8/128"]
ADDRESSES += ["1:2:3:4:5:6:7::", "::2:3:4:5:6:7:8", "0001:0db8::0001", "64:ff9b::192.0.2.1", "1:2:3:4:5:6:1.2.3.4"]
NOT_ADDRESSES = ["256.0.0.1", "10.0.0", "010.0.0.1", "10.0.0.0/33", "10.0.0.0/", "10.0.0.1:80", "[::1]", "::/129"]
NOT_ADDRESSES += ["1::2::3", ":::", "1:2:3:4:5:6:7", "1:2:3:4::5:6:7:8", "12345::", "1.2.3.4::", "::1.2.3"]
