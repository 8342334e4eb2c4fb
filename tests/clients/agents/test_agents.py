"""Agent frameworks and Codex, with their default settings. `make test-agents` installs them in build/agents."""

import json
import shutil
from pathlib import Path

import pytest

from quartet_server.contract.settings import GatewayModel
from tests.clients.outside import greedy_granite, run_client
from tests.support.deployment import serve
from tests.unit.gateway.agents.scripted_agent import Agent, call, thought
from tests.unit.gateway.scripted import gateway_before

pytestmark = pytest.mark.long

MODEL = "assistant"  # the Agents SDK would take what comes before a slash for a provider
MODELS = [GatewayModel(name=MODEL)]
HERE = Path(__file__).parent
INSTALLED = HERE.parents[2] / "build" / "agents"
PYTHON_LOOP = [INSTALLED / "venv/bin/python", HERE / "loops.py"]
NODE_LOOP = ["node", INSTALLED / "loops.mjs"]
LOOPS = {
    "OpenAI Agents SDK": [*PYTHON_LOOP, "openai_agents"],
    "Pydantic AI": [*PYTHON_LOOP, "pydantic_ai"],
    "Pydantic AI over Messages": [*PYTHON_LOOP, "pydantic_ai_anthropic"],
    "Anthropic SDK": [*PYTHON_LOOP, "anthropic"],
    "Vercel AI SDK": [*NODE_LOOP, "openai"],
    "Vercel AI SDK over Messages": [*NODE_LOOP, "anthropic"],
}
CODEX_CONFIG = """
model = "{model}"
model_provider = "quartet"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
features.plugins = false

[model_providers.quartet]
name = "Quartet"
base_url = "{url}/v1"
env_key = "OPENAI_API_KEY"
wire_api = "responses"
"""


@pytest.fixture
def run(tmp_path):
    shutil.copy(HERE / "loops.mjs", INSTALLED)  # Node looks for packages beside a script
    return lambda command, url, model=MODEL: run_client(command, url, model, tmp_path)


@pytest.mark.parametrize("mode", ["whole", "streamed"])
@pytest.mark.parametrize("client", LOOPS)
async def test_a_client_finishes_a_loop_with_a_model_that_thinks(run, client, mode):
    calling = thought("I should look.") + "Looking." + call("get_weather", city="Paris")
    agent = Agent(calling, thought("Now I know.") + "It is sunny.", model=MODEL)
    async with gateway_before(agent, models=MODELS) as gateway:
        outcome = json.loads(await run([*LOOPS[client], mode], gateway.url))
    assert outcome == {"cities": ["Paris"], "answer": "It is sunny."}
    first, second = agent.prompts
    # By default this one sends only the ids of a thought and of a text.
    sent_back = call("get_weather", city="Paris") if client == "Vercel AI SDK" else calling
    assert second.startswith(f"{first}{sent_back}<|end|>\n<|start|>tool\nSunny, 23 degrees.")


async def test_codex_completes_a_turn_that_runs_a_command(run, tmp_path):
    calling = thought("I should read it.") + call("exec_command", cmd="cat note.txt")
    agent = Agent(calling, "I have read it.", model=MODEL)
    (tmp_path / "note.txt").write_text("The word is marzipan.")
    (tmp_path / ".codex").mkdir()
    async with gateway_before(agent, models=MODELS) as gateway:
        (tmp_path / ".codex/config.toml").write_text(CODEX_CONFIG.format(model=MODEL, url=gateway.url))
        command = [INSTALLED / "node_modules/.bin/codex", "exec", "--skip-git-repo-check", "Read note.txt."]
        assert await run(command, gateway.url) == "I have read it."
    first, second = agent.prompts
    assert second.startswith(first + calling)
    assert "The word is marzipan." in second


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    model = greedy_granite(tmp_path_factory.mktemp("checkpoint"))
    with serve(tmp_path_factory.mktemp("granite"), {"models": [model]}) as pods:
        yield pods


@pytest.mark.parametrize("client", ["OpenAI Agents SDK", "Pydantic AI", "Anthropic SDK", "Vercel AI SDK"])
async def test_a_client_finishes_a_loop_with_trained_weights(run, granite, client):
    outcome = json.loads(await run([*LOOPS[client], "streamed"], granite.url, "granite"))
    assert "Paris" in outcome["cities"][0]
    assert "23" in outcome["answer"]
