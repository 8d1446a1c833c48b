import json
import shutil

import pytest

import lidarpan
from lidarpan.errors import InputError
from lidarpan.training.loop import TrainingRun
from tests.support.synthetic_datasets import write_folder_dataset
from tests.support.training import build_settings, create_run


def test_last_validation_scores_whole_split(tmp_path):
    overrides = "train={steps: 11, batch_size: 1, validations: 2}", "data.simulator.val_frames=14"
    create_run(tmp_path, *overrides).train()
    actual = json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])
    expected = lidarpan.evaluate_model(lidarpan.load_model(tmp_path / "last.safetensors"), build_settings(*overrides))
    assert actual["semantic/mIoU"] == pytest.approx(expected["semantic/mIoU"], abs=1e-9)


@pytest.mark.parametrize("change", ["add", "rename", "copy"])
def test_resume_requires_the_same_frames(change, tmp_path):
    root = tmp_path / "data"
    write_folder_dataset(root, frame_count=6)
    shutil.rmtree(root / "ImageSets")  # the split is then derived from the file names
    settings = build_settings(f"data.sources={root}", "model.refinement=null")
    TrainingRun(settings, tmp_path / "run").train(lambda step, loss: False)
    if change == "copy":
        shutil.move(root, tmp_path / "original")
        shutil.copytree(tmp_path / "original", root, copy_function=shutil.copyfile)
        assert TrainingRun(settings, tmp_path / "run", resume=True).train_state.step == 1
        return
    first_name = min((root / "points").iterdir()).stem
    for path in list(root.glob(f"*/{first_name}.*")):
        (shutil.copyfile if change == "add" else shutil.move)(path, path.with_stem("zzz"))
    with pytest.raises(InputError, match="split had"):
        TrainingRun(settings, tmp_path / "run", resume=True)
