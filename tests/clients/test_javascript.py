import os
import shutil
import subprocess
from pathlib import Path


def test_openais_javascript_client_works_unchanged(split, tmp_path):
    for name in ("package.json", "openai.test.mjs"):
        shutil.copy(Path(__file__).with_name(name), tmp_path)
    subprocess.run(["npm", "install", "--no-audit", "--no-fund", "--ignore-scripts"], cwd=tmp_path, check=True)
    environment = {**os.environ, "OPENAI_BASE_URL": f"{split.url}/v1"}
    subprocess.run(["node", "--test", "openai.test.mjs"], cwd=tmp_path, env=environment, check=True)
