"""onnxruntime's telemetry begins by saving an id for the machine, so an empty home shows that it is off."""

import subprocess
import sys


def test_the_voice_detector_starts_no_telemetry(tmp_path):
    script = "from quartet_server.media.voice_activity import VoiceDetector; VoiceDetector()"
    subprocess.run([sys.executable, "-c", script], env={"HOME": str(tmp_path)}, check=True)
    assert list(tmp_path.iterdir()) == []
