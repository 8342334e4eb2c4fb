"""`kvTransport: nixl` between two pods, on the host's memory and over the pods' network."""

import json

from quartet_server.contract.settings import NIXL_PORTS
from tests.cluster.kubectl import KIND
from tests.cluster.resources import OFFLINE_HUB
from tests.support.deployment import SMOLLM
from tests.unit.operator.specs import resource

NIXL_CONNECTIONS = """
import json, psutil
print(json.dumps([(c.laddr.port, c.raddr.port) for c in psutil.net_connections("tcp") if c.status == "ESTABLISHED"]))
"""


def test_kv_goes_through_nixls_own_ports_and_gives_transformers_answer(namespace, create):
    models = [{"name": "chat", "uri": f"hf://{SMOLLM}"}]
    spec = {"device": "cpu", "kvTransport": "nixl", "hub": OFFLINE_HUB, "prefill": {}, "decode": {}}
    name = create(resource("nixl", models=models, **spec))
    namespace.wait_ready(name)
    with namespace.client(name) as client:
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        reply = client.chat.completions.create(model="chat", messages=messages, temperature=0, max_tokens=7)
    assert reply.choices[0].message.content == "The capital of France is Paris."

    counters = {sample.name: sample.value for sample in namespace.samples(name, "decode")}
    assert counters["quartet_prefill_tokens_total"] == 0
    assert counters["quartet_handoff_bytes_total"] > 0
    connections = json.loads(namespace.python(f"{name}-decode", NIXL_CONNECTIONS))
    assert any(port in NIXL_PORTS for ports in connections for port in ports)
    (model,) = namespace.get(KIND, name)["status"]["models"]
    assert not model.get("notes")
