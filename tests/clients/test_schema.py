"""schemathesis, from our own OpenAPI description, against a model of each task."""

import json
import subprocess
import sys
from pathlib import Path

from tests.support.deployment import PIPER, fetch, samples, serve
from tests.support.tools import TEMPLATES

# Most requests would otherwise name no model that exists, and end at once.
HOOKS = """
import schemathesis

MODELS = {"chat": "ending", "completions": "ending", "speech": "pocket", "embeddings": "embed", "rerank": "rerank"}
MODELS |= {"transcriptions": "whisper", "translations": "whisper", "classify": "rerank", "encode": "whisper"}
MODELS |= dict.fromkeys(("responses", "input_tokens", "messages", "count_tokens"), "ending")
MODELS |= {"tokenize": "ending", "detokenize": "ending"}
BOUND_BY_MORE_THAN_THE_SCHEMA = ["min_tokens", "stop_token_ids", "truncate_prompt_tokens", "logit_bias", "best_of", "n"]

@schemathesis.hook
def before_call(context, case, kwargs):
    if isinstance(case.body, dict) and isinstance(name := case.body.get("model"), str):
        case.body["model"] = "voice" if len(name) == 3 else MODELS[case.path.split("/")[-1]]
        if len(name) % 2 == 0:  # so that enough requests get as far as a model
            for field in BOUND_BY_MORE_THAN_THE_SCHEMA:
                case.body.pop(field, None)
"""


def test_no_generated_request_gets_a_5xx_or_an_error_of_another_shape(zoo, tmp_path):
    models = [
        zoo.model(
            "ending", chatTemplate=TEMPLATES["hermes"], maxContext=600, transcribeWith="whisper", speakWith="pocket"
        ),
        *map(zoo.model, ("pocket", "whisper")),
        {"name": "voice", "uri": f"hf://{PIPER}"},
        {"name": "embed", "uri": "hf://sentence-transformers/all-MiniLM-L6-v2"},
        {"name": "rerank", "uri": "hf://cross-encoder/ms-marco-MiniLM-L6-v2"},
    ]
    (tmp_path / "hooks.py").write_text(HOOKS)
    with serve(tmp_path, {"models": models, "gateway": {"fetchMedia": False, "limits": {"choices": 3}}}) as pods:
        command = [Path(sys.executable).with_name("schemathesis"), "run", f"{pods.url}/openapi.json", "--seed=1"]
        command += ["--checks=not_a_server_error,response_schema_conformance", "--phases=fuzzing", "--max-examples=40"]
        command += ["--suppress-health-check=all", "--request-timeout=120"]
        subprocess.run(command, cwd=tmp_path, env={"SCHEMATHESIS_HOOKS": "hooks", "PYTHONPATH": "."}, check=True)
        page = fetch(f"{pods.url}/metrics")
        assert len(json.loads(fetch(f"{pods.url}/openapi.json"))["paths"]) == 21
    assert not samples(page, "quartet_gateway_requests_total", status="500")  # also those inside a stream
    for route in ("chat", "completions", "speech", "embeddings", "rerank"):
        assert sum(samples(page, "quartet_gateway_requests_total", route=route, status="200")), route
