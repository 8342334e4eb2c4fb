"""Records what transformers' own processors make of the tests' clips. It needs torchvision, and nothing of Quartet."""

import json
import tempfile
from pathlib import Path

import torch
import transformers
from transformers.video_utils import load_video

from tests.support.video_models import RECORD, VIDEO_FAMILIES, save_video_model
from tests.support.videos import PHOTOS, SLIDE_QUESTION, SMOLVLM2, noise_clip, pixel_digest, slide_show


def process(folder, source, file, question, **options):
    """Returns the inputs for a message of a video and a question, with the numbers of the frames that were sampled."""
    path = folder / "clip.mp4"
    path.write_bytes(file)
    sampled = []

    def read_with_pyav(_, sample_indices_fn):
        """transformers would choose torchcodec. Its reader for PyAV needs no further package."""
        frames, metadata = load_video(str(path), backend="pyav", sample_indices_fn=sample_indices_fn)
        sampled.extend(map(int, metadata.frames_indices))
        return [frames], [metadata]

    processor = transformers.AutoProcessor.from_pretrained(source)
    processor.video_processor.fetch_videos = read_with_pyav
    content = [{"type": "video", "path": str(path)}, {"type": "text", "text": question}]
    inputs = processor.apply_chat_template(
        [{"role": "user", "content": content}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        processor_kwargs={"do_sample_frames": True, "padding": False, **options},
    )
    return processor, inputs, sampled


def record_tiny(folder, model_type):
    save_video_model(folder, model_type)
    rate = {} if "num_frames" in VIDEO_FAMILIES[model_type]["video"] else {"fps": 2}
    _, inputs, frames = process(folder, folder, noise_clip(), "Why?", **rate)
    (pixels,) = (inputs[name] for name in inputs if name.startswith("pixel_values"))
    return {"frames": frames, "prompt": inputs["input_ids"][0].tolist(), "pixels": pixel_digest(pixels)}


def record_smolvlm2(folder):
    clip = slide_show([Path(__file__).parents[3] / "shared/media" / name for name in PHOTOS])
    processor, inputs, frames = process(folder, SMOLVLM2, clip, SLIDE_QUESTION)
    model = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM2, dtype=torch.float32)
    answer = model.generate(**inputs, max_new_tokens=40, do_sample=False)[0, inputs["input_ids"].shape[1] :].tolist()
    prompt = inputs["input_ids"][0].tolist()
    return {"frames": frames, "prompt": prompt, "answer": answer, "text": processor.decode(answer)}


def main():
    records = {}
    for name in [*VIDEO_FAMILIES, SMOLVLM2]:
        with tempfile.TemporaryDirectory() as folder:
            records[name] = record_smolvlm2(Path(folder)) if name == SMOLVLM2 else record_tiny(Path(folder), name)
    lines = [f"{json.dumps(name)}: {json.dumps(record)}" for name, record in records.items()]
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
